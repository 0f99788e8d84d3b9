"""Verification accepts rounding, and nothing else."""

import numpy as np
import pytest
from detectron2.structures import Boxes

import d2trace
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.detections import Detections
from d2trace.runtime.images.reading import read_image
from d2trace.verify.detector.reference import Reference
from d2trace.verify.judges.compare import compare
from tests.families import build
from tests.toy import Toy, toy

ROWS = ["boxes", "scores", "classes", "masks"]


@pytest.fixture(scope="module")
def eager():
    reference, image = Reference(d2trace.build_model("demo")), read_image(DEMO_IMAGE)
    assert len(reference(image)) >= 3
    return lambda jitter=None: reference(image, jitter=jitter)


def altered(expected, **changes):
    outputs = {name: changes.get(name, np.copy)(value) for name, value in expected.outputs.items()}
    return Detections(expected.image_size, outputs)


def rows(expected, index):
    return altered(expected, **dict.fromkeys(ROWS, lambda value: value[index]))


def test_a_planted_wrong_rewrite_is_rejected_and_nothing_is_published(tmp_path):
    def clip_too_far(self, box_size):
        self.tensor = self.tensor.clamp(min=2, max=min(box_size))

    rewrite = d2trace.register_rewrite(Boxes.clip, clip_too_far)
    try:
        with pytest.raises(d2trace.VerificationError, match=r"(?s)stage: capture.*Boxes\.clip"):
            d2trace.export(build("rpn"), tmp_path / "out", format="torchscript")
    finally:
        rewrite.remove()
    assert list(tmp_path.iterdir()) == []


def test_finding_nothing_is_not_taken_for_agreement(tmp_path):
    report = d2trace.export(
        build("c4"), tmp_path, format="torchscript", score_threshold=1
    ).verification
    assert "before the score threshold" in report["notes"][0]
    assert report["detections"] >= 10


class Diverged(Toy):
    def finish(self, found):
        found.scores = (found.scores - 2).sqrt()
        return found


def test_a_model_that_gives_nan_is_blamed_and_not_the_export(tmp_path):
    with pytest.raises(d2trace.VerificationError, match="model itself gives NaN .* in scores"):
        d2trace.export(toy(Diverged), tmp_path, format="torchscript")


def test_order_does_not_matter(eager):
    verdict = compare(eager(), rows(eager(), np.s_[::-1]), ROWS, {}, eager)
    assert (verdict.problem, verdict.flips, len(verdict.matching.pairs)) == (None, 0, len(eager()))


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("boxes", lambda boxes: boxes + 0.3, "boxes"),
        ("boxes", lambda boxes: boxes * np.nan, "detections"),
        ("scores", lambda scores: scores - 0.002, "scores"),
        ("classes", lambda classes: classes + 1, "detections"),
        ("masks", lambda masks: np.roll(masks, 1, 2), "masks"),
    ],
)
def test_one_detection_just_past_a_limit_is_named(eager, name, change, named):
    found = altered(eager(), **{name: lambda value: np.concatenate([change(value[:1]), value[1:]])})
    assert compare(eager(), found, ROWS, {"score": 0.5, "nms": 0.5}, eager).problem.startswith(
        named
    )


def test_a_lost_detection_passes_only_if_it_sat_on_the_threshold(eager):
    expected = eager()
    found = rows(expected, np.s_[:-1])
    assert "1 of detectron2's" in compare(expected, found, ROWS, {"score": 0.5}, eager).problem
    verdict = compare(expected, found, ROWS, {"score": float(expected.scores[-1])}, eager)
    assert (verdict.problem, verdict.flips) == (None, 1)


def test_a_witness_proves_a_flip_inside_the_model():
    model, image = d2trace.build_model("demo"), read_image(DEMO_IMAGE)
    reference = Reference(model)
    everything = reference(image)
    model.roi_heads.box_predictor.test_score_thresh = float(everything.scores[-1])
    expected = reference(image)
    assert len(expected) == len(everything) - 1
    verdict = compare(
        expected, everything, ROWS, {}, lambda jitter: reference(image, jitter=jitter)
    )
    assert (verdict.problem, verdict.flips) == (None, 1)
