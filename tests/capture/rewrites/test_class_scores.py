import numpy as np
import pytest
import torch
from detectron2.structures import Instances

import d2trace
from d2trace.models.scenes import drawn_scene
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.images.reading import read_image
from d2trace.verify.detector.reference import Reference
from tests.families import build
from tests.parity import as_predictor
from tests.toy import toy

slow = pytest.mark.slow
OTHER_FAMILIES = ("retinanet", "cascade", "fcos", "c4", "rotated", "lvis")


def rows_before_nms(model, image):
    """From the outputs of the model's layers, with no code of the export or of its reference."""
    heads = [model.head] if hasattr(model, "head") else model.roi_heads.box_predictor
    heads, outputs = heads if hasattr(heads, "__len__") else [heads], []

    def keep(_head, _inputs, output):
        outputs.append(torch.utils._pytree.tree_map(torch.clone, output))

    hooks = [head.register_forward_hook(keep) for head in heads]
    Reference(model)(image)
    for hook in hooks:
        hook.remove()
    if not hasattr(model, "head"):
        return torch.stack([logits.softmax(1) for logits, _ in outputs]).mean(0)[:, :-1].numpy()

    def flat(levels, width):
        return torch.cat([one[0].permute(1, 2, 0).reshape(-1, width) for one in levels]).sigmoid()

    logits, _, *centres = outputs[0]
    scores = flat(logits, model.num_classes)
    return (scores * flat(centres[0], 1)).sqrt().numpy() if centres else scores.numpy()


def assert_are_eagers(found, model, image):
    rows = rows_before_nms(model, image)
    assert len(found) > 2 and found.class_scores.shape == (len(found), rows.shape[1])
    assert np.abs(found.class_scores[:, None] - rows).max(2).min(1).max() < 1e-4
    own = found.class_scores[np.arange(len(found)), found.classes]
    np.testing.assert_array_equal(own, found.scores)
    assert np.ptp(rows, axis=0).max() > 0.01  # or any row would do


@pytest.mark.parametrize(
    "family",
    ["faster_rcnn", *(pytest.param(one, marks=slow) for one in OTHER_FAMILIES)],
)
def test_class_scores_are_eagers_rows_before_nms(family):
    model, image = build(family), drawn_scene(120, 150, 0, 3)
    found = as_predictor(d2trace.trace(model, class_scores=True))(image)
    assert_are_eagers(found, model, image)
    expected = Reference(model, class_scores=True)(image)
    assert_are_eagers(expected, model, image)
    assert Reference(model)(image).class_scores is None


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    d2trace.export("demo", folder := tmp_path_factory.mktemp("scores"), class_scores=True)
    return folder


@slow
def test_an_artifact_gives_them_in_python_in_records_and_in_tiles(artifact):
    image = read_image(DEMO_IMAGE)
    found = d2trace.load(artifact)(image)
    assert_are_eagers(found, d2trace.build_model("demo"), image)
    first = found.class_scores[0].tolist()
    assert found.to_record()["detections"][0]["extras"]["class_scores"] == first
    assert d2trace.to_instances(found).class_scores[0].tolist() == first
    tiled = d2trace.load(artifact, tile=min(image.shape[:2]) * 2 // 3)(image)
    assert len(tiled) > 2 and (tiled.class_scores.max(1) == tiled.scores).all()


@slow
def test_they_are_verified_again_and_converted(artifact, tmp_path):
    assert d2trace.verify_artifact(artifact)["detections"] > 10
    assert d2trace.verify_artifact(artifact, recorded=True)["detections"] > 3
    d2trace.convert(artifact, tmp_path, format="onnx")
    assert d2trace.verify_artifact(tmp_path)["detections"] > 10
    assert d2trace.load(tmp_path)(DEMO_IMAGE).class_scores.shape[1] == 3


@slow
@pytest.mark.parametrize("family", ["faster_rcnn", "retinanet"])
@pytest.mark.parametrize("options", [{"static": (96, 128)}, {"batch": 2}], ids=str)
def test_they_survive_padding(family, options, tmp_path):
    model, image = build(family), drawn_scene(96, 128, 0, 3)
    d2trace.export(model, tmp_path, format="onnx", class_scores=True, **options)
    assert_are_eagers(d2trace.load(tmp_path)(image), model, image)


@slow
def test_verification_notices_the_rows_of_other_detections(tmp_path, monkeypatch):
    from d2trace.capture.rewrites import box_head

    right = box_head.with_class_scores
    monkeypatch.setattr(box_head, "with_class_scores", lambda f, s, rows: right(f, s, rows * 0))
    with pytest.raises(d2trace.VerificationError, match="class_scores: off by"):
        d2trace.export("demo", tmp_path, class_scores=True)


def test_a_model_with_its_own_inference_is_refused():
    with pytest.raises(d2trace.InputError, match="Leave out --class-scores"):
        d2trace.trace(toy(), class_scores=True)


@slow
def test_own_code_after_the_head_keeps_them_or_is_refused(tmp_path):
    def sure(_heads, _inputs, output):
        return [one[one.scores > 0.6] for one in output[0]], output[1]

    def own(_heads, _inputs, output):
        output[0][0].class_scores = output[0][0].scores[:, None]

    def fresh(_heads, _inputs, output):
        (one,) = output[0]
        return [Instances(one.image_size, pred_boxes=one.pred_boxes, scores=one.scores)], {}

    model = d2trace.build_model("demo")
    with model.roi_heads.register_forward_hook(sure):
        d2trace.export(model, tmp_path, class_scores=True)
    assert_are_eagers(d2trace.load(tmp_path)(DEMO_IMAGE), model, read_image(DEMO_IMAGE))
    for hook, cause in [(own, "gives `class_scores` itself"), (fresh, "results do not")]:
        with (
            model.roi_heads.register_forward_hook(hook),
            pytest.raises(d2trace.InputError, match=cause),
        ):
            d2trace.trace(model, class_scores=True)
