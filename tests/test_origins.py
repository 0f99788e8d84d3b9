"""A manifest holds no absolute path, and `verify` still finds the model."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from d2trace.errors import InputError
from d2trace.formats.torch.blank_paths import blank_paths
from d2trace.formats.torch.scripting import save_script
from d2trace.manifest import Labels, Manifest
from d2trace.models import zoo
from d2trace.models.build import build_model
from d2trace.origins import without_paths
from d2trace.settings import ModelOptions
from d2trace.workflows.original import reference_for


@pytest.mark.parametrize(
    "given, shared",
    [
        ("/home/ann/My Runs/final.pth::model", ".../final.pth::model"),
        ("MODEL.WEIGHTS=/data/a.pth", "MODEL.WEIGHTS=.../a.pth"),
        ("C:\\Users\\ann\\a.yaml", ".../a.yaml"),
        ("['/data/a.pkl', '/data/b c/d.pkl']", "['.../a.pkl', '.../d.pkl']"),
        ("`x / 2` at /home/ann/net.py:3, and/or 1/2", "`x / 2` at .../net.py:3, and/or 1/2"),
        ("https://ann:secret@example.org/a/b.pth?token=1", "https://example.org/a/b.pth"),
        ("detectron2://COCO/a.pkl", "detectron2://COCO/a.pkl"),
        ("COCO-Detection/a.yaml", "COCO-Detection/a.yaml"),
    ],
)
def test_paths_lose_their_folders(given, shared):
    assert without_paths({"a": [given]}) == {"a": [shared]}
    assert without_paths(shared) == shared


class Doubling(torch.nn.Module):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values * 2


def test_torchscript_names_no_source_file(tmp_path):
    save_script(torch.jit.script(Doubling()), file := tmp_path / "model.ts")
    with zipfile.ZipFile(file) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert bytes(Path(__file__).parent) not in content
    assert torch.jit.load(file)(torch.tensor(3)) == 6


def test_a_compiled_package_keeps_its_layout_without_this_machines_folders(tmp_path):
    library = b"\0%s/utils.h\0weights" % bytes(Path(torch.__file__).parent)
    with zipfile.ZipFile(file := tmp_path / "model.aoti.pt2", "w") as archive:
        archive.writestr("model.so", library)
    blank_paths(file)
    with zipfile.ZipFile(file) as archive:
        blanked = archive.read("model.so")
    assert (
        len(blanked) == len(library) and blanked.replace(b"_", b"") == b"\0//torch/utils.h\0weights"
    )


def test_verify_finds_the_files_here_and_asks_for_them_elsewhere(tmp_path, monkeypatch):
    config = shutil.copy(zoo.PRESETS / "demo.yaml", tmp_path / "mine.yaml")
    weights = shutil.copy(zoo.DEMO_WEIGHTS, tmp_path / "final.safetensors")
    overrides, names = ["OUTPUT_DIR", tmp_path, "INPUT.MIN_SIZE_TEST", 96], ["/m/0a", "/m/0b", "c"]
    source = build_model(config, weights, overrides, class_names=names).d2trace_info.source
    notes = [f"see {tmp_path}/net.py:3"]
    Manifest("onnx", [], [], Labels(names), source=source, notes=notes).write(tmp_path)
    text = (tmp_path / "manifest.json").read_text()
    assert str(tmp_path.parent) not in text and json.loads(text)["source"]["class_names"] == names
    manifest = Manifest.read(tmp_path)
    assert (
        reference_for(manifest, None, ModelOptions()).info.source["state_sha256"]
        == source["state_sha256"]
    )

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(InputError, match="(?s)mine.yaml.*--config"):
        reference_for(manifest, None, ModelOptions())
    with pytest.raises(InputError, match="(?s)final.safetensors.*--weights"):
        reference_for(manifest, config, ModelOptions())
    assert reference_for(manifest, config, ModelOptions(weights=weights)).info.rule.min_size == 96
