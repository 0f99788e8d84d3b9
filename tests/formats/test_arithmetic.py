"""Arithmetic on sizes gives Python's results, and on tensors torch's, in every format."""

import math
import operator

import numpy as np
import pytest
import torch

import d2trace
from d2trace.errors import TraceError
from d2trace.formats.openvino.ratios import OPERATIONS, Ratio, ratio_of
from tests.capture.own_code.following import exported
from tests.capture.own_code.models import spots
from tests.formats import calculators

# At most of these, float32 or a truncating division gives another result for some number.
SIZES = [(170, 137), (100, 70), (63, 90), (128, 123), (191, 141), (90, 63), (48, 48), (70, 98)]


def assert_follows(model, folder):
    predictor = d2trace.load(folder, trust_code=True)
    for height, width in SIZES:
        image = np.zeros((height, width, 3), np.uint8)
        image[:48, :48] = spots(10, 48, 48)
        given = {"image": torch.from_numpy(image).permute(2, 0, 1)}
        (expected,) = model([given | {"height": height, "width": width}])
        found = predictor(image).outputs
        assert len(expected.pop("instances")) == 10
        for name, value in expected.items():
            where = f"{name} at {height} x {width}"
            np.testing.assert_array_equal(found[name], value.numpy(), where, strict=True)


@pytest.mark.parametrize("format", ["onnx", "openvino", "torchscript"])
def test_every_result_is_exact(format, tmp_path):
    model, _ = exported(calculators.Everything, tmp_path, format, samples=(), verify=False)
    assert_follows(model, tmp_path)


def test_what_needs_float64_is_refused_only_where_there_is_none(tmp_path):
    with pytest.raises(TraceError, match=r"calculators\.py:\d+\n.*int\(w \* scale \+ 0\.5\)"):
        exported(calculators.OwnResize, tmp_path, "openvino", samples=(), verify=False)
    model, _ = exported(calculators.OwnResize, tmp_path, "onnx", samples=(), verify=False)
    assert_follows(model, tmp_path)


@pytest.mark.parametrize("factor", [0.1, 0.35, 0.7, 1.1, -0.55, 2 / 3, 0.29])
def test_a_product_with_a_decimal_has_the_errors_of_float64(factor):
    product = OPERATIONS[operator.mul]
    for number in [*range(-100, 1300, 10), *(step * 81_900 for step in range(1, 20))]:
        ratio = product(Ratio(torch.tensor(number)), ratio_of(factor))
        for rounding in (math.floor, math.ceil, math.trunc, round):
            assert OPERATIONS[rounding](ratio) == rounding(number * factor), (number, rounding)


def test_a_product_that_openvino_would_wrap_is_an_error(tmp_path):
    model, _ = exported(calculators.Hashed, tmp_path, "openvino", samples=(), verify=False)
    assert_follows(model, tmp_path)
    with pytest.raises(d2trace.InputError, match="32 bits"):
        d2trace.load(tmp_path)(np.zeros((300, 300, 3), np.uint8))
