"""`verify` and `bench` build the model that a manifest names, and run no code that it chooses."""

import shutil
from dataclasses import replace

import pytest

import d2trace
from d2trace.errors import InputError
from d2trace.manifest import Manifest
from d2trace.models.recorded import check_recorded_source
from tests.paths import DATA

LAZY = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py"


@pytest.mark.parametrize("command", [d2trace.verify_artifact, d2trace.benchmark])
@pytest.mark.parametrize(
    "config, overrides",
    [
        ("model/notes.py", []),
        ("model/notes.PY", []),
        ("~/model/notes.py", []),
        (LAZY, ["model.backbone.top_block._target_=os.mkdir", "model.backbone.top_block.path=ran"]),
        (LAZY, ["model.input_format={_target_:os.mkdir,path:ran}"]),
    ],
)
def test_no_code_runs(tmp_path, monkeypatch, command, config, overrides):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = shutil.copytree(DATA / "v1/onnx", tmp_path / "model")
    for name in ("notes.py", "notes.PY"):
        (folder / name).write_text("raise KeyboardInterrupt")
    source = {"config": config, "overrides": overrides, "random_weights": True}
    replace(Manifest.read(folder), source=source).write(folder)
    with pytest.raises(InputError, match="If you trust"):
        command(folder)
    assert not (tmp_path / "ran").exists()


def test_plain_or_trusted_overrides_pass():
    source = {"config": LAZY, "overrides": ["model.roi_heads.num_classes=3"]}
    assert check_recorded_source(source, None, {}) is None
    source["overrides"] += ["model.backbone._target_=mine.Net"]
    assert check_recorded_source(source, None, {"trust_code": True}) is None
    with pytest.raises(InputError, match="mine.Net"):
        check_recorded_source(source, LAZY, {})
