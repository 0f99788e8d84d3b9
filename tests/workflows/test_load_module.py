"""An artifact as a module: its stages, its copies, and what it may be put inside."""

import copy
import io
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import fx, nn
from torchvision.ops import roi_align

import d2trace
from d2trace.cli.main import main
from d2trace.models.scenes import drawn_scene
from d2trace.verify.recorded.file import read_record
from tests.capture.own_code import models
from tests.families import FAMILIES, build
from tests.parity import as_predictor, assert_same, discs
from tests.paths import DATA, ROOT
from tests.toy import Toy, toy

IMAGE = torch.tensor(discs(120, 330, 3))


@pytest.fixture(scope="module")
def demo():
    return d2trace.build_model("demo", overrides=["INPUT.MIN_SIZE_TEST", "160"])


@pytest.fixture(scope="module")
def folder(demo, tmp_path_factory):
    d2trace.export(demo, folder := tmp_path_factory.mktemp("demo"))
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    d2trace.export(toy(), folder := tmp_path_factory.mktemp("toy"))
    return folder


class Classified(nn.Module):
    """A second stage, which looks at each box."""

    def __init__(self, detector):
        super().__init__()
        self.detector, self.classifier = detector, nn.Linear(3 * 4 * 4, 5)

    def forward(self, image):
        found = self.detector(image)
        crops = roi_align(image.permute(2, 0, 1)[None] / 255, [found["boxes"]], 4, sampling_ratio=2)
        return {**found, "kind": self.classifier(crops.flatten(1))}


def same(one, other):
    assert len(one["scores"]) and one.keys() == other.keys()
    return all(torch.equal(one[name], other[name]) for name in one)


def test_it_behaves_as_modules_do(demo, folder):
    module = d2trace.load_module(folder).eval().to("cpu")
    assert isinstance(module, fx.GraphModule) and "self.backbone(" in module.code
    assert assert_same(demo, IMAGE.numpy(), as_predictor(module)(IMAGE.numpy())) == 3
    torch.save(module, saved := io.BytesIO())
    saved.seek(0)
    for twin in (copy.deepcopy(module), torch.load(saved, weights_only=False)):
        assert same(twin(IMAGE), module(IMAGE)) and twin.manifest == module.manifest
    twin.backbone.bottom_up.stem.conv1.folded_weight.zero_()
    assert not len(twin(IMAGE)["scores"])
    twin.load_state_dict(module.state_dict())
    assert same(twin(IMAGE.permute(2, 0, 1).contiguous().permute(1, 2, 0)), module(IMAGE))
    module.score_threshold = 1.0
    assert not len(module(IMAGE)["scores"])
    with pytest.raises(d2trace.InputError, match="uint8 tensor of height x width x 3"):
        module(IMAGE.permute(2, 0, 1))


def test_stages_are_the_models_own(demo, folder):
    module, batch, seen = d2trace.load_module(folder), torch.rand(2, 3, 64, 96), []
    with torch.no_grad():
        torch.testing.assert_close(module.backbone(batch), demo.backbone(batch), atol=1e-3, rtol=0)
    before = module(IMAGE)
    module.backbone.register_forward_hook(lambda _module, _inputs, maps: seen.append(list(maps)))
    assert same(module(IMAGE), before) and seen == [["p2", "p3", "p4", "p5", "p6"]]
    module.backbone = demo.backbone
    torch.testing.assert_close(module(IMAGE), before, atol=1e-3, rtol=0)
    with pytest.raises(d2trace.InputError, match="no stage 'backbones'"):
        module.backbones = demo.backbone


def test_a_predictor_takes_a_tensor(small):
    predictor = d2trace.load(small)
    expected = predictor(IMAGE.numpy()).boxes
    for tensor in (IMAGE, IMAGE.permute(2, 0, 1)):
        assert len(expected) and np.array_equal(predictor(tensor).boxes, expected)
    with pytest.raises(d2trace.InputError, match="must be uint8"):
        predictor(IMAGE / 255)


@pytest.mark.parametrize("release", [pytest.param("v1", marks=pytest.mark.slow), "53c73ee"])
def test_an_old_artifact_has_unknown_stages_and_converts(release, tmp_path, caplog):
    module = d2trace.load_module(DATA / release / "graphmodule")
    assert "stages are unknown" in caplog.text
    with pytest.raises(AttributeError, match="stages are unknown"):
        module.backbone.eval()
    assert d2trace.convert(module, tmp_path, format="onnx").verification["detections"] > 0
    assert d2trace.verify_artifact(tmp_path, recorded=True)["detections"] > 0


def test_wrapped_it_exports_with_free_sizes(small, tmp_path):
    wrapped, blank = Classified(d2trace.load_module(small)), torch.zeros(50, 50, 3).byte()
    manifest = d2trace.export(wrapped, tmp_path, example_inputs=(blank,), format="onnx")
    assert manifest.inputs[0].shape == ["height", "width", 3] and not manifest.notes
    expected = wrapped(IMAGE)["kind"].detach().numpy()
    assert len(expected) and np.allclose(d2trace.load(tmp_path)(IMAGE)["kind"], expected, atol=1e-4)
    with pytest.raises(d2trace.InputError, match="d2trace.convert, or give example_inputs"):
        d2trace.export(wrapped, tmp_path)


def test_a_size_that_the_wrapper_fixes_is_said(small, tmp_path):
    class Shaded(Classified):
        def forward(self, planes):
            shaded = planes * torch.linspace(0.8, 1, 330)
            return super().forward(shaded.byte().permute(1, 2, 0))

    example = (IMAGE.permute(2, 0, 1).float(),)
    manifest = d2trace.export(Shaded(d2trace.load_module(small)), tmp_path, example_inputs=example)
    assert manifest.inputs[0].shape == [3, "axis1", 330]
    assert manifest.notes == [
        "axis 2 of `planes` is fixed at 330, as the module refuses another length"
    ]


def test_converting_keeps_names_record_and_threshold(small, tmp_path, capsys):
    assert main(["convert", str(small), "--format", "onnx", "--output", str(tmp_path)]) == 0
    assert "verified against its source module" in capsys.readouterr().out
    old, new = (d2trace.load(one) for one in (small, tmp_path))
    assert new.manifest.labels.class_names == ["a", "b", "c"]
    scenes = [read_record(one / "recorded.npz", old.manifest)[0] for one in (small, tmp_path)]
    kept = [one[0].results[None].scores for one in scenes]
    assert len(kept[0]) and np.array_equal(*kept)
    assert assert_same(toy(), IMAGE.numpy(), new(IMAGE)) > 0
    assert not len(d2trace.load(tmp_path, score_threshold=1.0)(IMAGE))
    assert d2trace.verify_artifact(tmp_path, toy())["detections"] > 0


def test_an_edit_is_converted_and_gets_a_record_of_its_own(small, tmp_path):
    module = d2trace.load_module(small)
    module.cells.register_forward_hook(lambda _module, _inputs, cells: cells * 0.5)
    manifest = d2trace.convert(wrapped := Classified(module), tmp_path, score_threshold=0.6)
    assert any("its own are recorded" in note for note in manifest.notes)
    assert module.score_threshold == 0.3 and manifest.thresholds["score"] == 0.6
    module.score_threshold = 0.6
    found, expected = d2trace.load(tmp_path)(IMAGE), wrapped(IMAGE)
    assert len(found) and np.allclose(found.extras["kind"], expected["kind"].detach(), atol=1e-4)
    assert d2trace.verify_artifact(tmp_path, recorded=True)["detections"] > 0
    assert d2trace.load_module(tmp_path).detector.cells.weight.shape == (7, 3, 8, 8)


def test_a_wrong_conversion_is_not_published(small, tmp_path, monkeypatch):
    def spoil(graph, _settings):
        graph.cells_bias += 0.05
        return True

    monkeypatch.setattr("d2trace.formats.passes.own_class_masks.apply", spoil)
    with pytest.raises(d2trace.VerificationError, match="Nothing was published"):
        d2trace.convert(small, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_converted_is_refused(small, tmp_path):
    d2trace.export(toy(), half := tmp_path / "half", precision="bf16", verify=False)
    d2trace.export(nn.ReLU(), part := tmp_path / "part", example_inputs=(torch.randn(2, 3),))
    sources = {"replace its source": small, "holds none": Toy(), "in bf16": half}
    sources |= {"holds no torch.fx graph": DATA / "v1/onnx", "one part": part}
    shutil.copytree(small, output := tmp_path / "copy")
    for message, source in sources.items():
        with pytest.raises(d2trace.InputError, match=message):
            d2trace.convert(output if source is small else source, output)
    assert len(d2trace.load(output)(IMAGE))


def test_float64_arithmetic_is_kept_or_refused(tmp_path):
    class Cropped(Toy):
        def describe(self, found, one):
            return {"instances": found, "rows": torch.zeros(int(one["height"] * 0.7) + 1)}

    d2trace.convert(module := d2trace.trace(toy(Cropped)), tmp_path, format="onnx")
    assert len(d2trace.load(tmp_path)(IMAGE[:90]).image_extras["rows"]) == int(90 * 0.7) + 1 == 63
    with pytest.raises(d2trace.TraceError, match="OpenVINO has no float64"):
        d2trace.convert(module, tmp_path, format="openvino")


@pytest.mark.parametrize("options", [{"batch": 2}, {"static": (40, 56)}], ids=str)
def test_a_batch_or_a_static_size_is_kept(options, tmp_path):
    manifest = d2trace.convert(d2trace.trace(toy(), **options), tmp_path, format="onnx")
    assert manifest.inputs[0].shape == (
        [2, "height", "width", 3] if manifest.batch else [40, 56, 3]
    )
    assert manifest.verification["detections"] > 0
    assert "its source was never compared with detectron2" in manifest.notes


def test_each_side_of_a_branch_is_converted_and_compared(tmp_path):
    module = pickle.loads(pickle.dumps(d2trace.trace(model := models.built(models.Crowded))))
    assert d2trace.convert(module, tmp_path, format="onnx").branches
    predictor, images = d2trace.load(tmp_path), [models.spots(count) for count in (5, 40)]
    assert all(assert_same(model, image, predictor(image)) for image in images)


@pytest.mark.slow
def test_a_side_that_cannot_be_forced_needs_a_sample(tmp_path):
    module = d2trace.trace(models.built(models.Guarded))
    with pytest.raises(d2trace.VerificationError, match="--sample-image that gets there"):
        d2trace.convert(module, tmp_path)
    assert len(d2trace.convert(module, tmp_path, sample_images=[models.spots(20)]).branches) == 3


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_converts(family, tmp_path):
    module = d2trace.trace(build(family))
    assert module.backbone.graph.nodes
    assert d2trace.convert(module, tmp_path, format="onnx").verification["passed"]


WITHOUT_DETECTRON2 = """
import json, sys
sys.modules.update(dict.fromkeys(["detectron2", "fvcore", "yacs", "omegaconf", "iopath"]))
import torch, d2trace

class Louder(torch.nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, image):
        found = self.detector(image)
        return {**found, "loud": found["scores"] * 2}

folder, stage, *lossy = sys.argv[1:]
module, seen = d2trace.load_module(folder), []
with module.get_submodule(stage).register_forward_hook(lambda *_: seen.append(1)):
    module(image := torch.zeros(40, 50, 3, dtype=torch.uint8))
d2trace.export(Louder(module), "part", example_inputs=(image,))
d2trace.convert(Louder(module), "onnx", format="onnx")
for precision in lossy:
    d2trace.convert(module, precision, format="openvino", precision=precision, calibrate="images")
reports = [d2trace.verify_artifact(one, recorded=True) for one in ("onnx", *lossy)]
print(json.dumps([len(seen), *(one["detections"] for one in reports)]))
"""


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_none_of_it_needs_detectron2(whole, request, tmp_path):
    (tmp_path / "images").mkdir()
    for seed in range(10):
        Image.fromarray(drawn_scene(200, 260, seed)).save(tmp_path / f"images/{seed}.png")
    (script := tmp_path / "run.py").write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})" + WITHOUT_DETECTRON2
    )
    source = request.getfixturevalue("folder" if whole else "small")
    words = ["backbone", "int8"] if whole else ["cells"]
    ran = subprocess.run(
        [sys.executable, script, source, *words], cwd=tmp_path, stdout=subprocess.PIPE, check=True
    )
    hooked, *detections = json.loads(ran.stdout.splitlines()[-1])
    assert hooked == 1 and len(detections) == len(words) and all(detections)
