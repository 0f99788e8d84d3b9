"""Branches on data: a conditional in the graph, one side by the rule, or refused."""

import pytest

from tests.own_code import models
from tests.own_code.following import counts_found, exported


@pytest.mark.parametrize("format", ["graphmodule", "torchscript", "onnx", "openvino"])
def test_sides_that_differ_only_on_crowded_images_are_both_followed(format, tmp_path):
    model, manifest = exported(models.Crowded, tmp_path, format)
    assert counts_found(model, tmp_path, [0, 30, 31, 45]) == [0, 30, 17, 28]
    (branch,) = manifest.branches
    assert (branch["file"], branch["code"]) == ("tests/own_code/models.py", "if len(found) > 30:")
    assert branch["handling"] == "conditional"
    assert manifest.verification["not_covered"] == []


@pytest.mark.parametrize("format", ["graphmodule", "onnx"])
def test_an_empty_guard_a_cap_and_a_filter_need_no_work(format, tmp_path):
    model, manifest = exported(models.Guarded, tmp_path, format)
    assert counts_found(model, tmp_path, [0, 1, 5, 20]) == [0, 1, 5, 9]
    assert [branch["handling"] for branch in manifest.branches] == ["conditional"] * 3


@pytest.mark.parametrize("format", ["graphmodule", "onnx"])
def test_a_write_in_place_happens_on_its_side_only(format, tmp_path):
    model, _ = exported(models.WritesOnOneSide, tmp_path, format, verify=False)
    assert counts_found(model, tmp_path, [0, 1, 4, 20]) == [0, 1, 4, 20]


def test_a_side_for_no_rows_may_be_dropped_once_eager_has_taken_it(tmp_path):
    model, manifest = exported(models.EmptySideInPython, tmp_path)
    (branch,) = manifest.branches
    assert (branch["handling"], branch["must_take"]) == ("empty side dropped", "false")
    assert counts_found(model, tmp_path, [0, 5]) == [0, 5]
