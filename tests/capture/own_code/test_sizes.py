"""Sizes that users' code keeps in tensors, turns into numbers, or takes from the data."""

import pytest

import d2trace
from tests.capture.own_code import models
from tests.capture.own_code.following import counts_found, exported


@pytest.mark.parametrize("format", ["onnx", pytest.param("graphmodule", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["SizesInTensors", "SizesAsNumbers", "Pooled", "KernelEach"])
def test_an_export_follows_eager_at_every_size(name, format, tmp_path):
    model, _ = exported(getattr(models, name), tmp_path, format)
    assert counts_found(model, tmp_path, [0, 1, 20]) == [0, 1, 20]


def test_a_second_nms_and_a_top_k_whose_count_depends_on_data(tmp_path):
    model, _ = exported(models.CountFromData, tmp_path, "onnx")
    assert counts_found(model, tmp_path, [0, 1, 5, 45]) == [0, 1, 4, 7]


def test_every_pixel_of_a_level_top_is_a_peak(tmp_path):
    exported(
        models.Peaks, tmp_path, "onnx", samples=(), verify=False
    )  # torch's rounding loses some too
    found = d2trace.load(tmp_path)(models.spots(5))
    assert (found.extras["extra"] - found.classes).tolist() == [6 * 8] * 5


def test_noise_is_that_of_one_seed_and_the_user_is_told(tmp_path, caplog):
    model, _ = exported(models.Noisy, tmp_path, "onnx")
    assert "torch.manual_seed(0)" in caplog.text
    assert counts_found(model, tmp_path, [5]) == [5]
