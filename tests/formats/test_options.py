"""Static shapes, batches, pasted masks and lower precisions."""

import pickle

import numpy as np
import pytest
from PIL import Image

import d2trace
from d2trace.capture.detector.capture import capture
from d2trace.models.scenes import drawn_scene
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.settings import ExportSettings
from tests.families import build
from tests.parity import as_predictor, assert_same, discs


@pytest.fixture(scope="module")
def demo():
    return d2trace.build_model("demo")


@pytest.mark.slow
def test_the_plain_graph_survives_pickling(demo):
    captured = capture(demo, demo.d2trace_info, ExportSettings())
    assert not captured.graph.meta["helped"]  # that is for users' own code
    predict = as_predictor(pickle.loads(pickle.dumps(d2trace.trace(demo))))
    for count, size in (3, (200, 500)), (0, (64, 48)), (1, (200, 201)):
        image = discs(*size, count)
        assert assert_same(demo, image, predict(image)) == count


@pytest.mark.slow
def test_each_image_of_a_batch_gets_its_own_pasted_masks(demo, tmp_path):
    d2trace.export(demo, tmp_path, format="torchscript", batch=2, paste_masks=True)
    images = [discs(150, 250, count) for count in (3, 0, 1)]
    found = d2trace.load(tmp_path, trust_code=True).batch(images)
    assert [assert_same(demo, *pair) for pair in zip(images, found)] == [3, 0, 1]
    assert found[0].mask_probs is None and found[0].masks.shape == (3, 150, 250)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "precision"),
    [
        ("openvino", "int8"),
        ("onnx", "mixed"),
        ("torchscript", "bf16"),
        ("openvino", "bf16"),
        ("onnx", "int8"),
        ("onnx", "fp16"),
        ("graphmodule", "fp16"),
    ],
)
def test_lower_precision_reports_its_loss_and_respects_the_limit(demo, format, precision, tmp_path):
    from d2trace.cli.main import main

    (folder := tmp_path / "images").mkdir()
    for seed in range(11):
        Image.fromarray(drawn_scene(200, 260, seed)).save(folder / f"{seed:02}.png")
    Image.new("RGB", (260, 200)).save(folder / "03.png")  # nothing for the mask head to see
    options = {"calibrate": folder} if precision in ("int8", "mixed") else {}
    output = tmp_path / "out"
    report = d2trace.export(
        demo, output, format=format, precision=precision, sample_images=[DEMO_IMAGE], **options
    ).verification
    assert 0 < report["loss"]["boxes"] < 0.15 and 0 < report["loss"]["masks"] < 0.15
    assert {"tall", "tiny", "no detections"} <= {image["name"] for image in report["images"]}
    assert set(report["class_loss"]) == {"circle", "square", "triangle"}
    if precision == "int8":
        assert [image["name"] for image in report["images"][:3]] == [
            "shapes.png",
            "01.png",
            "06.png",
        ]
    assert d2trace.load(output, trust_code=True)(DEMO_IMAGE).boxes.dtype == np.float32
    assert main(["verify", str(output), "--max-loss", "0", "--trust-code"]) == 1


@pytest.mark.slow
def test_mixed_precision_keeps_the_pooling_loop_of_a_wide_model(tmp_path):
    for seed in range(3):
        Image.fromarray(drawn_scene(96, 128, seed)).save(tmp_path / f"{seed}.png")
    model = build("faster_rcnn", "MODEL.FPN.OUT_CHANNELS", "128")
    options = {"precision": "mixed", "calibrate": tmp_path, "verify": False}
    manifest = d2trace.export(model, tmp_path / "out", format="onnx", **options)
    assert "row_pooling" in manifest.passes
    assert len(d2trace.load(tmp_path / "out")(tmp_path / "0.png")) == 10


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"precision": "int8", "calibrate": "."}, "--format openvino"),
        ({"format": "onnx", "precision": "int8"}, "--calibrate"),
        ({"format": "tflite"}, "graphmodule, onnx"),
        ({"skip_passes": ["winogard"]}, "winograd"),
        ({"format": "aoti", "target": "gpu"}, "CPU only"),
        ({"record_samples": True}, "--sample-image"),
        ({"batch": 0}, "1 or more"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_built(options, advice, tmp_path):
    with pytest.raises(d2trace.InputError, match=advice):
        d2trace.export("no such config", tmp_path, **options)


def test_a_missing_extra_gets_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setattr("d2trace.formats.base.find_spec", lambda name: name != "onnxscript" or None)
    with pytest.raises(d2trace.InputError, match="-m pip install onnxscript"):
        d2trace.export("demo", tmp_path, format="onnx")
