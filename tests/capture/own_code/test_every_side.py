"""Verification compares every side of a branch with eager, or publishes nothing."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import d2trace
from d2trace.capture import scope
from d2trace.models.info import InputRule
from tests.capture.own_code import models
from tests.capture.own_code.following import counts_found, exported


def test_sides_that_no_image_reaches_are_forced_together(tmp_path):
    steps = []
    model, manifest = exported(models.Unreachable, tmp_path, "onnx", progress=steps.append)
    forced = manifest.verification["forced"]
    assert [line.partition("` at ")[2].partition(", ")[2] for line in forced] == [
        "where it is true: its test overridden",
        "after the `and`: its test overridden",
        "where it is false: its test overridden",
        "where it is true: its test overridden",
    ]
    assert sum("exporting a copy" in step for step in steps) == 2
    assert manifest.verification["not_covered"] == []
    assert len(d2trace.verify_artifact(tmp_path, model)["forced"]) == 4


@pytest.fixture
def wrong_on_the_rare_side(monkeypatch):
    """A capture that gets the constant 0.125 wrong."""
    isolate = scope.isolate_writes

    def faulty(graph):
        for node in graph.graph.nodes:
            node.args = tuple(0.25 if isinstance(a, float) and a == 0.125 else a for a in node.args)
        isolate(graph)

    monkeypatch.setattr(scope, "isolate_writes", faulty)


def test_a_fault_on_a_forced_side_stops_the_export(tmp_path, wrong_on_the_rare_side):
    with pytest.raises(d2trace.VerificationError, match=r"(?s)scores.*to reach.*> 500"):
        exported(models.Unreachable, tmp_path / "out")
    assert not (tmp_path / "out").exists()


class RarePart(nn.Module):
    def forward(self, x):
        if x.sum() > 1e9:
            return x - 0.125
        return x * 2


def test_a_parts_sides_are_forced_too(tmp_path, request):
    example = (torch.arange(24.0).reshape(2, 3, 4),)
    manifest = d2trace.export(RarePart(), tmp_path, example_inputs=example)
    assert "where it is true: its test overridden" in manifest.verification["forced"][0]
    request.getfixturevalue("wrong_on_the_rare_side")
    with pytest.raises(d2trace.VerificationError, match="x.sum"):
        d2trace.export(RarePart(), tmp_path, example_inputs=example)


class WindowsPart(nn.Module):
    def forward(self, x):
        return models.windows_of(x, 7)


@pytest.mark.parametrize("is_part", [False, True])
def test_a_side_that_needs_a_size_which_the_resize_never_gives(tmp_path, request, is_part):
    def export():
        if is_part:
            return d2trace.export(WindowsPart(), tmp_path, example_inputs=torch.rand(1, 3, 9, 11))
        model = models.built(models.InWindows)
        model.d2trace_info = replace(model.d2trace_info, rule=InputRule("RGB", 48, 4096))
        return d2trace.export(model, tmp_path, sample_images=[models.spots(3)])

    (forced,) = export().verification["forced"]
    assert forced.endswith(("false: images of 224x224", "false: images of 448x448"))
    request.getfixturevalue("wrong_on_the_rare_side")
    with pytest.raises(d2trace.VerificationError, match=r"with images of \d+x\d+, to reach"):
        export()


def test_a_limit_is_lowered_for_a_side_that_counts_on_it(tmp_path):
    model, manifest = exported(models.CapsAtFifty, tmp_path)
    assert manifest.verification["forced"][0].endswith("where it is true: `50` at 2")
    assert counts_found(model, tmp_path, [48]) == [36]


def test_a_side_that_cannot_be_reached_is_refused_with_its_line(tmp_path):
    with pytest.raises(
        d2trace.VerificationError, match=r"(?s)not be forced.*models.py:\d+.*> 1000"
    ):
        exported(models.CannotBeForced, tmp_path)


def test_a_later_check_does_not_pass_a_side_that_nothing_has_compared(tmp_path):
    model, _ = exported(models.Unreachable, tmp_path, verify=False)
    with pytest.raises(d2trace.VerificationError, match="has not been compared"):
        d2trace.verify_artifact(tmp_path, model, sample_images=[models.spots(3)])


def halves_when_crowded(self, found, one):
    if len(found) > 30:
        found = found[found.pred_classes != 1]
        found.scores = found.scores * 0.5
    return found


@pytest.mark.parametrize("name", ["Crowded", "Spots"])
def test_the_sides_of_a_stand_in_must_be_reached_by_images(name, tmp_path):
    cls = getattr(models, name)
    stand_in = halves_when_crowded if name == "Crowded" else models.Unreachable.finish
    rewrite = d2trace.register_rewrite(cls.finish, stand_in)
    try:
        if name == "Crowded":
            assert exported(cls, tmp_path)[1].verification["forced"] == []
        else:  # the original has no such test, so there is nothing to force alike
            with pytest.raises(d2trace.VerificationError, match="has not been compared"):
                exported(cls, tmp_path)
    finally:
        rewrite.remove()


def test_a_case_has_exactly_one_detection(tmp_path):
    _, manifest = exported(models.Spots, tmp_path, samples=[40])
    assert 1 in [case["detections"] for case in manifest.verification["images"]]


class OneLabel(nn.Module):
    def forward(self, inputs):
        grey = inputs[0]["image"].float().mean(0) / 255
        return [{"sem_seg": torch.stack([grey, grey + 2, grey / 2])}]


def test_a_semantic_map_of_one_class_proves_nothing(tmp_path):
    with pytest.raises(d2trace.VerificationError, match="every pixel the same label"):
        exported(OneLabel, tmp_path)


class AlwaysFindsSeveral(models.NeverEmptyWithoutABranch):
    def detect(self, one):
        image = one["image"].clone()
        image[:, :16, :16] = 255
        return super().detect({**one, "image": image})


def test_a_threshold_of_the_models_own_is_raised_until_one_detection_is_left(tmp_path):
    report = exported(AlwaysFindsSeveral, tmp_path)[1].verification
    assert report["forced"][0].startswith("a result with exactly one detection: `score_thr` at 0.9")
    assert report["not_covered"] == []
