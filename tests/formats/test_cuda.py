"""What only a real GPU shows. Without one, all of these are skipped."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from detectron2.config import get_cfg
from PIL import Image

import d2trace
from d2trace.models.scenes import drawn_scene
from d2trace.models.zoo import DEMO_IMAGE
from tests.families import FAMILIES, build
from tests.paths import ROOT
from tests.toy import Toy, toy

V1 = ROOT / "tests" / "data" / "v1"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
with_onnx = pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs onnxruntime-gpu",
)
FORMATS = ["graphmodule", "torchscript", pytest.param("onnx", marks=with_onnx)]
VARIANTS = {
    "free": {},
    "batch": {"batch": 2, "paste_masks": True},
    "static": {"static": (240, 320)},
    "fp16": {"precision": "fp16"},
}


@pytest.fixture
def tf32(monkeypatch):
    """As on Ampere and later with the switches that many training scripts set."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)


def check_on_cuda(folder, model=None):
    report = d2trace.verify_artifact(folder, model, device="cuda", trust_code=True)
    assert report["detections"] >= 10 or d2trace.load(
        folder, trust_code=True
    ).signature.names() == ["semantic"]
    assert (
        d2trace.verify_artifact(folder, recorded=True, device="cuda", trust_code=True)["device"]
        == "cuda"
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_demo_verifies_although_tf32_is_on(variant, format, tf32, tmp_path):
    options = VARIANTS[variant]
    d2trace.export("demo", tmp_path, format=format, target="gpu", **options)
    check_on_cuda(tmp_path)
    assert torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32


@with_onnx
def test_int8_verifies(tmp_path):
    for seed in range(11):
        Image.fromarray(drawn_scene(200, 260, seed)).save(tmp_path / f"{seed}.png")
    options = {"target": "gpu", "precision": "int8", "calibrate": tmp_path}
    d2trace.export("demo", folder := tmp_path / "out", format="onnx", **options)
    check_on_cuda(folder)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_verifies(family, format, tmp_path):
    d2trace.export(model := build(family), tmp_path, format=format, target="gpu")
    check_on_cuda(tmp_path, model)


@pytest.mark.parametrize("format", FORMATS)
def test_an_old_file_for_cpus_runs_under_autocast_on_a_torch_device(format):
    expected = d2trace.load(V1 / format, trust_code=True)(DEMO_IMAGE).boxes
    with torch.autocast("cuda"):
        found = d2trace.load(V1 / format, device=torch.device("cuda:0"), trust_code=True)(
            DEMO_IMAGE
        ).boxes
    assert len(found) > 2
    np.testing.assert_allclose(found, expected, atol=0.01)


@with_onnx
def test_a_file_that_was_tuned_for_cpus_says_so(tmp_path, caplog):
    model = build("faster_rcnn", "MODEL.FPN.OUT_CHANNELS", "128")
    assert "row_pooling" in d2trace.export(model, tmp_path, format="onnx", verify=False).passes
    d2trace.load(tmp_path, device="cuda")
    assert "--target gpu" in caplog.text


@pytest.mark.parametrize("format", FORMATS)
def test_a_threshold_at_load_and_a_gpu_that_is_not_there(format):
    scores = d2trace.load(V1 / format, device="cuda", trust_code=True)(DEMO_IMAGE).scores
    between = float(scores[1:3].mean())
    assert (
        len(
            d2trace.load(V1 / format, device="cuda", score_threshold=between, trust_code=True)(
                DEMO_IMAGE
            )
        )
        == 2
    )
    with pytest.raises(d2trace.InputError, match="cuda:99"):
        d2trace.load(V1 / format, device="cuda:99", trust_code=True)


def test_one_file_runs_on_the_cpu_and_the_gpu_at_once(tmp_path):
    d2trace.export(toy(), tmp_path, target="gpu", verify=False)
    predictors = [d2trace.load(tmp_path, device=name) for name in ("cpu", "cuda")]
    on_cpu, on_gpu = (predictor(DEMO_IMAGE).boxes for predictor in predictors)
    assert len(on_cpu) > 2
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.01)


class WithPlainTensor(Toy):
    def finish(self, found):
        found.scores = found.scores * self.damping
        return found


def test_a_live_model_is_exported_with_no_more_gpu_memory(tmp_path):
    model = toy(WithPlainTensor).cuda()
    model.damping = torch.tensor(0.99, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    assert d2trace.export(model, tmp_path).verification["detections"] > 10
    assert torch.cuda.max_memory_allocated() == held
    assert model.damping.is_cuda and model.cells.weight.is_cuda


@pytest.mark.parametrize("background", [False, True])
def test_the_hook_exports_a_model_that_trains_on_the_gpu(background, tmp_path):
    (cfg := get_cfg()).merge_from_file(str(ROOT / "configs" / "demo.yaml"))
    cfg.MODEL.DEVICE = "cuda"
    model = d2trace.build_model("demo").cuda().train()
    d2trace.swap_parts(model)
    model.backbone(torch.rand(1, 3, 64, 64, device="cuda"))["p3"].sum().backward()
    hook = d2trace.ExportHook(cfg, output=tmp_path, background=background)
    hook.trainer = SimpleNamespace(model=model, max_iter=1, iter=0)
    hook.after_step()
    hook.after_train()
    assert len(d2trace.load(tmp_path / "model_final", device="cuda")(DEMO_IMAGE)) > 2


def test_swapped_parts_find_what_eager_finds():
    model = d2trace.build_model("demo").cuda()
    inputs = [{"image": torch.tensor(drawn_scene(200, 260, 0)).permute(2, 0, 1)}]
    with torch.no_grad():
        expected = model(inputs)[0]["instances"]
        d2trace.swap_parts(model)
        found = model(inputs)[0]["instances"]
    assert len(found) > 0 and found.scores.is_cuda
    assert torch.equal(found.scores, expected.scores)
    assert torch.equal(found.pred_masks, expected.pred_masks)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("part", ["backbone", "roi_heads"])
def test_a_part_verifies(part, format, tmp_path):
    model = d2trace.build_model("demo").cuda()
    d2trace.export(model, tmp_path, part=part, format=format, target="gpu")
    assert d2trace.verify_artifact(tmp_path, device="cuda", trust_code=True)


def test_a_whole_graph_follows_its_input_to_the_gpu():
    graph, image = d2trace.trace("demo"), torch.tensor(drawn_scene(200, 260, 0))
    expected = graph(image)["classes"]
    assert len(expected) > 0 and torch.equal(graph.cuda()(image.cuda())["classes"].cpu(), expected)


def test_a_loaded_module_follows_its_input_to_the_gpu(tmp_path):
    d2trace.export("demo", tmp_path, target="gpu")
    module, image = d2trace.load_module(tmp_path), torch.tensor(drawn_scene(200, 260, 0))
    expected = module(image)["classes"]
    assert len(expected) > 0 and torch.equal(module.cuda()(image.cuda())["classes"].cpu(), expected)
