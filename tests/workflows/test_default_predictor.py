"""The drop-in for detectron2's DefaultPredictor, and its cache."""

import importlib
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor as Eager
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from detectron2.utils.visualizer import Visualizer
from safetensors.torch import load_file

import d2trace
from d2trace import DefaultPredictor
from d2trace.workflows.default_predictor import cache
from d2trace.workflows.default_predictor.key import key_of
from tests.parity import discs
from tests.paths import DATA, ROOT
from tests.toy import toy

BGR = discs(120, 330, 3)[:, :, ::-1]
OWN = """
import os
from tests.toy import Toy
import tiny_helpers
from torch.nn import functional as F

class Tiny(Toy):
    def __init__(self, cfg):
        super().__init__()
        self.test_score_thresh = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST

    def detect(self, one):
        return super().detect({**one, "image": self.squeezed(one["image"])})

    def squeezed(self, image):
        return F.interpolate(image[None], (32, 32), mode="bilinear")[0]

    def finish(self, found):
        found.scores = tiny_helpers.damped(found.scores) * float(os.environ.get("TINY_GAIN", 1))
        return found
"""
HELPERS = "SHARE = {}\ndef damped(scores):\n    return scores {} SHARE\n"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("D2TRACE_CACHE", str(tmp_path / "cache"))


def config(file, weights, tmp_path):
    (cfg := get_cfg()).merge_from_file(str(file))
    torch.save({"model": weights}, tmp_path / "model.pth")
    cfg.MODEL.DEVICE, cfg.MODEL.WEIGHTS = "cpu", str(tmp_path / "model.pth")
    return cfg


@pytest.fixture
def stock(tmp_path):
    weights = load_file(DATA / "panoptic_keypoints.safetensors")
    return config(DATA / "panoptic_keypoints.yaml", weights, tmp_path)


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """The config of a user's own model, and what rewrites that model's helpers."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(cache, "_FASTEST_FIRST", ("onnx",))
    (tmp_path / "tiny_model.py").write_text(OWN)

    def write(share=0.9, operator="*"):
        (tmp_path / "tiny_helpers.py").write_text(HELPERS.format(share, operator))
        importlib.invalidate_caches()
        importlib.reload(importlib.import_module("tiny_helpers"))

    write()
    monkeypatch.setitem(
        META_ARCH_REGISTRY._obj_map, "Tiny", importlib.import_module("tiny_model").Tiny
    )
    cfg = config(ROOT / "configs/demo.yaml", toy().state_dict(), tmp_path)
    cfg.MODEL.META_ARCHITECTURE, cfg.INPUT.MIN_SIZE_TEST = "Tiny", 40
    yield cfg, write
    del sys.modules["tiny_model"], sys.modules["tiny_helpers"]


def assert_alike(found, expected):
    assert len(found) == len(expected) > 0 and found.image_size == expected.image_size
    for name, values in expected.get_fields().items():
        if name == "pred_masks":
            assert (found.pred_masks != values).sum() <= 2
        elif name != "pred_keypoint_heatmaps":
            pair = (getattr(one, "tensor", one) for one in (found.get(name), values))
            torch.testing.assert_close(*pair, atol=2e-3, rtol=1e-3)


def exports(capsys):
    return capsys.readouterr().err.count("exports this model once")


@pytest.mark.slow
def test_it_gives_eagers_dict_and_pictures(stock, capsys):
    stock.merge_from_list(["TEST.AUG.ENABLED", True, "INPUT.FORMAT", "RGB"])
    stock.DATASETS.TEST = ("coco_2017_val_panoptic_separated",)
    predictor, eager = DefaultPredictor(stock.clone()), Eager(stock)
    found, expected = predictor(BGR), eager(BGR)
    assert found.keys() == expected.keys() and predictor.metadata is eager.metadata
    assert type(found["instances"]) is Instances and type(found["instances"].pred_boxes) is Boxes
    assert_alike(found["instances"], expected["instances"])
    torch.testing.assert_close(found["sem_seg"], expected["sem_seg"], atol=1e-2, rtol=0)
    assert (found["panoptic_seg"][0] != expected["panoptic_seg"][0]).sum() <= 2

    def drawn(result):
        np.random.seed(0)
        return (
            Visualizer(BGR, eager.metadata).draw_panoptic_seg(*result["panoptic_seg"]).get_image()
        )

    assert (drawn(found) != drawn(expected)).mean() < 1e-3
    stock.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 1.0
    assert not len(DefaultPredictor(stock)(BGR)["instances"]) and exports(capsys) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_on_cuda_it_gives_eagers_results_there(stock, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # for eager's sake
    stock.MODEL.DEVICE = "cuda"
    found = DefaultPredictor(stock.clone())(BGR)["instances"]
    assert found.scores.is_cuda
    assert_alike(found, Eager(stock)(BGR)["instances"])


def test_the_key_has_all_that_shapes_the_file_and_no_more(stock, monkeypatch):
    def name(*changes, weights="0"):
        (cfg := stock.clone()).merge_from_list(changes)
        return key_of(cfg, weights, ["onnx"]).name

    idle = ["SOLVER.BASE_LR", 0.5, "OUTPUT_DIR", "x", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.9]
    assert name() == name(*idle) and not key_of(stock, "0", ["onnx"]).has_own_code
    names = [
        name(),
        name(weights="1"),
        name("INPUT.MIN_SIZE_TEST", 99),
        name("MODEL.PIXEL_MEAN", [1, 2, 3]),
    ]
    monkeypatch.setattr(Boxes, "clip", lambda self, size: None)
    assert len({*names, name()}) == 5


def test_no_change_gets_a_stale_file(tiny, capsys, monkeypatch):
    cfg, write = tiny

    def check(count):
        assert_alike(DefaultPredictor(cfg)(BGR)["instances"], Eager(cfg)(BGR)["instances"])
        assert exports(capsys) == count

    check(1)
    check(0)
    write(share=0.8)
    check(1)
    monkeypatch.setenv("TINY_GAIN", "0.5")
    check(1)
    times = os.stat(cfg.MODEL.WEIGHTS)
    torch.save({"model": {k: -v for k, v in toy().state_dict().items()}}, cfg.MODEL.WEIGHTS)
    os.utime(cfg.MODEL.WEIGHTS, ns=(times.st_atime_ns, times.st_mtime_ns))
    monkeypatch.setattr(cache, "KEPT", 1)
    check(1)
    (file,) = cache.cache_folder().glob("*/artifact/model.onnx")
    file.write_bytes(b"damaged")
    check(1)


@pytest.mark.slow
def test_without_a_record_the_export_itself_is_compared(tiny, capsys, monkeypatch):
    monkeypatch.setattr("d2trace.verify.recorded.recording.MOST_BYTES", 0)
    for gain, count in (("1", 1), ("1", 0), ("0.5", 1)):
        monkeypatch.setenv("TINY_GAIN", gain)
        assert len(DefaultPredictor(tiny[0])(BGR)["instances"]) and exports(capsys) == count


@pytest.mark.slow
def test_openvino_compiles_once_and_notices_damage(tiny, monkeypatch):
    monkeypatch.setattr(cache, "_FASTEST_FIRST", ("openvino",))
    expected = Eager(cfg := tiny[0])(BGR)["instances"]
    DefaultPredictor(cfg)
    (file,) = cache.cache_folder().glob("*/compiled/*")
    with monkeypatch.context() as patch:
        patch.setattr("openvino.Core.compile_model", lambda *_: pytest.fail("it compiles again"))
        assert_alike(DefaultPredictor(cfg)(BGR)["instances"], expected)
    weight = toy().cells.weight.detach().numpy().tobytes()
    assert weight in (content := file.read_bytes())
    file.write_bytes(content.replace(weight, bytes(len(weight))))
    assert_alike(DefaultPredictor(cfg)(BGR)["instances"], expected)


def test_the_key_follows_code_that_did_not_run(tiny):
    cfg, write = tiny
    names = [key_of(cfg, "0", []).name]
    for change in ({}, {"operator": "/"}, {"share": 0.7}):
        write(**change)
        names.append(key_of(cfg, "0", []).name)
    assert names[0] == names[1] and len(set(names)) == 3


def test_a_program_that_changes_the_model_gets_eager(tiny, caplog):
    predictor = pickle.loads(pickle.dumps(DefaultPredictor(tiny[0])))
    assert len(predictor(BGR)["instances"])
    with pytest.raises(d2trace.InputError, match="cv2.imread gives None"):
        predictor(None)
    predictor.model.test_score_thresh = 1.0
    assert not len(predictor(BGR)["instances"]) and "runs eager detectron2" in caplog.text


@pytest.mark.slow
def test_processes_that_start_at_once_export_once(tiny, tmp_path):
    (tmp_path / "cfg.pkl").write_bytes(pickle.dumps(tiny[0]))
    code = """import pickle, numpy, d2trace, tiny_model, detectron2.modeling as m
m.META_ARCH_REGISTRY.register(tiny_model.Tiny)
predictor = d2trace.DefaultPredictor(pickle.load(open("cfg.pkl", "rb")))
print(len(predictor(numpy.full((50, 60, 3), 200, "uint8"))["instances"]))"""
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
    options |= dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    runs = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(3)]
    counts, logs = zip(*(run.communicate() for run in runs))
    assert len(set(counts)) == 1 and int(counts[0]) > 0
    assert "".join(logs).count("exports this model once") == 1


@pytest.mark.parametrize("missing", [["detectron2"], ["detectron2", "torch"]], ids=str)
def test_an_artifact_needs_no_detectron2(missing):
    code = f"""import sys; sys.modules.update(dict.fromkeys({missing}))
import d2trace
from d2trace.models.zoo import DEMO_IMAGE
plain = d2trace.load(folder := {str(DATA / "v1/onnx")!r})
predictor, expected = d2trace.DefaultPredictor(folder), plain(DEMO_IMAGE)
found = predictor(plain.read(DEMO_IMAGE)[:, :, ::-1])["instances"].to("cpu")
assert len(found) == len(expected) > 0 and len(found[0]) == len(found[-1].pred_boxes) == 1
assert (found.pred_boxes.tensor.cpu().numpy() == expected.boxes).all()
assert (found[found.scores > 0].pred_masks.numpy() == expected.masks).all()
assert found[:1].pred_classes.tolist() == expected.classes[:1].tolist()
assert not len(found[found.scores > 1].pred_boxes.area())
print(predictor.metadata.get("thing_classes") == plain.manifest.labels.class_names)"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"True"
