"""A format and a pass are data: this file adds one of each, and nothing else knows of them."""

import pickle

import pytest
import torch

import d2trace
from d2trace.formats import FORMATS
from d2trace.formats.base import Format
from d2trace.formats.passes.runner import Pass
from d2trace.models.scenes import drawn_scene
from d2trace.signature import THRESHOLD_NAME
from tests.parity import assert_same
from tests.toy import toy


def sign(graph, settings):
    graph.register_buffer("signed", torch.ones(1))
    return True


class Pickled(Format):
    name = "pickled"
    files = ("model.pickle",)
    extra = "pickled"
    libraries = ("torch",)
    precisions = ("fp32",)
    passes = (Pass("sign", "file", sign), Pass("never", "file", sign, lambda settings: False))

    def save(self, draft, folder):
        draft.passes.run("file", draft.graph)
        (folder / self.files[0]).write_bytes(pickle.dumps(draft.graph))

    def open(self, folder, signature, options):
        graph = pickle.loads((folder / self.files[0]).read_bytes())
        if options.score_threshold is not None:
            setattr(graph, THRESHOLD_NAME, torch.tensor(options.score_threshold))
        return lambda inputs: {
            name: value.numpy() for name, value in graph(torch.tensor(inputs["image"])).items()
        }


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FORMATS, "pickled", Pickled())


def test_it_exports_verifies_and_loads(tmp_path):
    model, image = toy(), drawn_scene(50, 70)
    manifest = d2trace.export(model, tmp_path, format="pickled")
    assert manifest.verification["detections"] > 20
    assert "sign" in manifest.passes and "never" not in manifest.passes
    assert assert_same(model, image, d2trace.load(tmp_path)(image)) > 5


def test_its_pass_can_be_skipped_and_its_precisions_hold(tmp_path):
    options = {"format": "pickled", "verify": False}
    assert "sign" not in d2trace.export(toy(), tmp_path, skip_passes=["sign"], **options).passes
    with pytest.raises(d2trace.InputError, match="fp16 needs another runtime"):
        d2trace.export(toy(), tmp_path, precision="fp16", **options)
