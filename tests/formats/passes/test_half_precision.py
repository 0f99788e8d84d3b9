"""fp16 keeps to the layers that it can hold, and is verified as a GPU would compute it."""

import numpy as np
import pytest
import torch
from torch import nn

import d2trace
from d2trace.formats import get_format
from d2trace.formats.base import LoadOptions
from d2trace.formats.passes import half_precision
from d2trace.manifest import TensorSpec
from d2trace.signature import Signature
from tests.formats.passes.graphs import graph_of, run_passes, saved
from tests.toy import Toy, toy


class Chain(nn.Module):
    """Gives the same for any `scale`, in fp32."""

    def __init__(self, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (nn.Conv2d(4, 4, 1) for _ in range(3))
        with torch.no_grad():
            self.a.weight *= scale
            self.a.bias *= scale
            self.b.weight /= scale

    def forward(self, image):
        return {"y": self.c(self.b(self.a(image).relu()).relu())}


def in_fp32(graph):
    weights = {name: value for name, value in graph.named_buffers() if "weight" in name}
    return "".join(sorted(n[0] for n, value in weights.items() if value.dtype == torch.float32))


@pytest.mark.parametrize(
    ("scale", "brightness", "kept"),
    [(1, 1, ""), (1e6, 1, "ab"), (1e-7, 1, "ab"), (100, 100, "ab"), (1, 1e6, "abc")],
)
def test_a_layer_that_fp16_cannot_hold_stays_in_fp32(scale, brightness, kept):
    chain = Chain(scale)
    image = torch.randn(2, 4, 5, 5) * brightness
    graph = graph_of(chain, image, [0])
    run_passes(graph, ["half_precision"], image)
    assert in_fp32(graph) == kept
    assert all(note.endswith(", ".join(kept)) for note in graph.meta.get("notes", ()))
    for harder in (image, image * 10):
        wanted = chain(harder)["y"]
        assert (graph(harder)["y"] - wanted).norm() < 0.01 * wanted.norm()


def test_a_layer_that_no_example_reached_stays_in_fp32():
    graph = graph_of(Chain(), torch.zeros(2, 4, 5, 5), [0])
    run_passes(graph, ["half_precision"], torch.zeros(0, 4, 5, 5))
    assert in_fp32(graph) == "abc"


class Times(nn.Module):
    """Three layers that multiply by 3, 1/4 and 1. Each product is exact in fp32."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Conv2d(1, 1, 1, bias=False) for _ in range(3)))
        for layer, factor in zip(self.layers, (3, 0.25, 1)):
            nn.init.constant_(layer.weight, factor)

    def forward(self, image):
        return {"y": self.layers(image)}


@pytest.mark.parametrize("format", ["onnx", "openvino", "graphmodule", "torchscript"])
def test_the_verified_arithmetic_is_fp16_to_the_bit(format, tmp_path):
    ones = torch.ones(2, 1, 4, 4)
    examples = lambda: [{"image": ones.numpy()}]  # noqa: E731
    load, _ = saved(Times(), ones, [0], format, tmp_path, precision="fp16", examples=examples)
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = every_half[np.isfinite(every_half)].astype(np.float32)
    image = torch.tensor(np.concatenate([halves, halves * 1.0003])).reshape(-1, 1, 4, 4)
    wanted = ((image.half().float() * 3).half().float() / 4).half().float()
    assert wanted.isinf().any()
    if (chosen := get_format(format)).widens_fp16:
        (copy := tmp_path / "copy").mkdir()
        chosen.write_true_fp16(tmp_path, copy)
        signature = Signature((), (TensorSpec("y", "float32", []),))
        run = chosen.open(copy, signature, LoadOptions(threads=1))
        found = torch.tensor(run({"image": image.numpy()})["y"])
    else:
        found = torch.cat([load()(part)["y"] for part in image.split(200)[::5]])
        wanted = torch.cat(wanted.split(200)[::5])
    assert torch.equal(found, wanted)


class Loud(Toy):
    """Its first layer, which only a branch holds, gives values over 65504."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        self.last = nn.Linear(1, 1, bias=False)
        for layer, factor in ((self.loud, 1e3), (self.quiet, 1e-3 * 1.1), (self.last, 0.9)):
            nn.init.constant_(layer.weight, factor)

    def finish(self, found):
        if found.scores.sum() > 1:
            loud = self.loud(found.scores[:, None] * 1e3)
            found.pred_boxes.tensor = found.pred_boxes.tensor * self.last(
                (self.quiet(loud) / 1e3 / found.scores[:, None]).nan_to_num(0, 0, 0)
            )
        return found


@pytest.mark.parametrize(
    "format",
    ["torchscript", *(pytest.param(name, marks=pytest.mark.slow) for name in ("onnx", "openvino"))],
)
def test_an_export_names_the_layers_that_stay(format, tmp_path):
    manifest = d2trace.export(toy(Loud), tmp_path, format=format, precision="fp16")
    assert "2 of 4 layers stay in fp32" in manifest.notes[0]
    assert manifest.notes[0].endswith("loud, quiet")
    emulated = {
        "emulated fp16 arithmetic" in case["routes"] for case in manifest.verification["images"]
    }
    assert emulated == {format != "torchscript"}


@pytest.mark.parametrize("format", ["onnx", pytest.param("openvino", marks=pytest.mark.slow)])
def test_an_overflow_that_only_true_fp16_shows_is_refused(format, tmp_path, monkeypatch):
    monkeypatch.setattr(half_precision, "out_of_range", lambda *_: set())
    with pytest.raises(d2trace.VerificationError, match="(?s)fp16.*emulated fp16 arithmetic"):
        d2trace.export(toy(Loud), tmp_path, format=format, precision="fp16")
