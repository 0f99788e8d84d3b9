"""Branches on data: a conditional in the graph, one side by the rule, or refused."""

import pytest

import d2trace
from d2trace.workflows.processes import results_of
from tests.capture.own_code import models
from tests.capture.own_code.following import counts_found, counts_traced, exported


@pytest.mark.parametrize("format", ["graphmodule", "torchscript", "onnx", "openvino"])
def test_sides_that_differ_only_on_crowded_images_are_both_followed(format, tmp_path):
    model, manifest = exported(models.Crowded, tmp_path, format)
    assert counts_found(model, tmp_path, [0, 30, 31, 45]) == [0, 30, 17, 28]
    (branch,) = manifest.branches
    assert (branch["file"], branch["code"]) == (
        "tests/capture/own_code/models.py",
        "if len(found) > 30:",
    )
    assert branch["handling"] == "conditional"
    assert manifest.verification["not_covered"] == []


def test_a_branch_is_exported_in_a_worker_with_a_frozen_heap(tmp_path):
    def export(folder):
        return exported(models.Crowded, folder, "torchscript")[1]

    (manifest,) = results_of(export, [tmp_path], 1)
    assert [branch["handling"] for branch in manifest.branches] == ["conditional"]
    assert manifest.verification["not_covered"] == []


@pytest.mark.parametrize("format", ["onnx", pytest.param("graphmodule", marks=pytest.mark.slow)])
def test_an_empty_guard_a_cap_and_a_filter_need_no_work(format, tmp_path):
    model, manifest = exported(models.Guarded, tmp_path, format)
    assert counts_found(model, tmp_path, [0, 1, 5, 20]) == [0, 1, 5, 9]
    assert [branch["handling"] for branch in manifest.branches] == ["conditional"] * 3


@pytest.mark.parametrize("format", ["onnx", pytest.param("graphmodule", marks=pytest.mark.slow)])
def test_a_write_in_place_happens_on_its_side_only(format, tmp_path):
    model, _ = exported(models.WritesOnOneSide, tmp_path, format, verify=False)
    assert counts_found(model, tmp_path, [0, 1, 4, 20]) == [0, 1, 4, 20]


def test_a_side_for_no_rows_may_be_dropped_once_eager_has_taken_it(tmp_path):
    model, manifest = exported(models.EmptySideInPython, tmp_path)
    (branch,) = manifest.branches
    assert (branch["handling"], branch["must_take"]) == ("empty side dropped", "false")
    assert counts_found(model, tmp_path, [0, 5]) == [0, 5]


def test_any_of_a_mask_is_a_test_for_no_rows(tmp_path):
    model, manifest = exported(models.ClassByClass, tmp_path, "onnx")
    assert [one["empty_side"] for one in manifest.branches] == ["false", "true"]
    assert counts_found(model, tmp_path, [0, 48]) == [0, 36]


def test_nothing_is_published_if_eager_never_took_the_dropped_side(tmp_path):
    with pytest.raises(d2trace.VerificationError, match=r"(?s)is_for_a_step.*nothing passes"):
        exported(models.NeverEmpty, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    _, unverified = exported(models.NeverEmpty, tmp_path / "out", verify=False)
    assert "only verification checks that" in unverified.notes[0]


def test_a_threshold_is_raised_in_a_twin_to_force_the_dropped_side(tmp_path):
    model, manifest = exported(models.NeverEmptyWithAThreshold, tmp_path)
    assert manifest.verification["forced"][-1].endswith("where it is false: `score_thr` at 1")
    assert model.score_thr == 0.1 and counts_found(model, tmp_path, [0]) == [1]


def test_the_empty_result_is_forced_for_a_threshold_of_the_models_own(tmp_path):
    _, manifest = exported(models.NeverEmptyWithoutABranch, tmp_path, "onnx")
    assert manifest.branches == []
    assert manifest.verification["forced"] == ["a result without detections: `score_thr` at 1"]


def test_each_guard_is_reached_by_the_twin_with_its_threshold(tmp_path):
    _, manifest = exported(models.TwoGuardedThresholds, tmp_path, "onnx")
    changes = [line.rpartition(": ")[2] for line in manifest.verification["forced"]]
    assert changes == ["`nms_thresh` at 1", "`score_thr` at 1", "`nms_thresh` at 1"]


def test_a_dropped_side_must_have_been_taken_in_every_round_if_a_fallback_follows(tmp_path):
    with pytest.raises(d2trace.VerificationError, match=r"(?s)no image made.*if keep.any"):
        exported(models.FallsBackAfterALoop, tmp_path)


@pytest.mark.parametrize(
    ("name", "format"),
    [("SureOrNone", "onnx"), ("StopsALoop", "graphmodule"), ("RaisesInAHelper", "onnx")],
)
def test_sides_take_in_the_callers_the_loop_or_the_try(name, format, tmp_path):
    model, manifest = exported(getattr(models, name), tmp_path, format)
    assert not any("must_take" in branch for branch in manifest.branches)
    assert all(counts_found(model, tmp_path, [0, 1, 2, 5, 30, 31, 48])[1:])


@pytest.mark.parametrize(
    "name", ["ListOnOneSide", "TextOnOneSide", "SetsThroughAClosure", "KeyOnOneSide"]
)
def test_sides_that_differ_in_python_take_in_the_rest_of_the_function(name):
    model = models.built(getattr(models, name))
    assert all(counts_traced(model, [0, 1, 30, 31, 48])[2:])


@pytest.mark.parametrize(
    "name", ["CrowdedInPython", "AllKept", "FieldOnOneSide", "EmptySideBranchesAgain"]
)
def test_any_other_branch_that_cannot_be_joined_is_refused_with_its_line(name):
    with pytest.raises(d2trace.TraceError, match=r"(?s)cannot be joined.*models.py:\d+.*# refused"):
        d2trace.trace(models.built(getattr(models, name)))


def test_a_side_that_raises_becomes_a_check(tmp_path):
    model, manifest = exported(models.Checks, tmp_path, "onnx", verify=False)
    assert [branch["handling"] for branch in manifest.branches] == ["and", "checked"]
    assert counts_found(model, tmp_path, [0]) == [0]
    with pytest.raises(Exception, match="== 40"):
        d2trace.load(tmp_path, trust_code=True)(models.spots(45))


def test_tests_on_whole_shapes_and_on_no_rows(tmp_path):
    model, _ = exported(models.ShapesAndTruths, tmp_path, "onnx")
    assert counts_found(model, tmp_path, [0, 20]) == [0, 20]


def test_the_model_gets_its_own_code_back():
    before = models.Crowded.finish.__code__
    d2trace.trace(models.built(models.Crowded))
    assert models.Crowded.finish.__code__ is before
