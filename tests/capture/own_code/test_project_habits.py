"""Habits of research code: a named device, caches by size, and operators on any number of rows."""

from functools import lru_cache

import pytest
import torch
from detectron2.layers import batched_nms
from detectron2.structures import ImageList, Instances
from torch.nn import functional as F

import d2trace
from d2trace.models.repairs import repaired_constructors
from tests.capture.own_code.following import counts_found, counts_traced, exported
from tests.capture.own_code.models import Spots, built


class NamesItsDevice(Spots):
    def finish(self, found, one):
        gains = torch.tensor([0.9, 0.8, 0.7]).cuda() * torch.ones(3, device="cuda:0")
        found.scores = found.scores.to(torch.device("cuda")) * gains[found.pred_classes]
        return found


def test_code_that_names_a_gpu_runs_on_the_cpu(tmp_path):
    exported(NamesItsDevice, tmp_path)
    assert counts_found(built(NamesItsDevice), tmp_path, (0, 5)) == [0, 5]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there the tensor stays on the GPU")
def test_so_does_a_constructor():
    with repaired_constructors():
        layer = torch.nn.Linear(2, 2).cuda()
    assert layer.weight.is_cpu


@lru_cache
def ramp(height, width):
    return torch.arange(height)[:, None] / 100 + torch.arange(width) / 1000


class CachesBySize(Spots):
    def finish(self, found, one):
        found.extra = found.scores * ramp(one["height"], one["width"]).amax()
        return found


class RollsItsRows(Spots):
    def finish(self, found, one):
        boxes = found.pred_boxes.tensor
        found.extra = torch.roll(boxes, (-1, 5), dims=(0, 1)) + 2 * boxes.roll(1, 1)
        return found


class AttendsAmongRows(Spots):
    def finish(self, found, one):
        rows = found.pred_boxes.tensor[None] / 50
        to_the_left = rows[..., :1] > rows[:, None, :, 0]  # of the first, there is nothing
        found.extra = F.scaled_dot_product_attention(rows, rows, rows, to_the_left)[0]
        found.more = F.scaled_dot_product_attention(rows, rows, rows, scale=2.0)[0]
        return found


class ClearsADiagonal(Spots):
    def finish(self, found, one):
        pairs = found.scores[:, None] * found.scores
        pairs.fill_diagonal_(0.25)
        found.extra = pairs.sum(1)
        return found


class ComparesInPlace(Spots):
    def __init__(self):
        super().__init__()
        self.register_buffer("gains", torch.arange(4.0))

    def finish(self, found, one):
        flags = found.pred_boxes.tensor.clone().gt_(20)
        flags[:, 0] *= 3
        found.far, found.first = (found.pred_boxes.tensor > 30).max(1)
        found.all_far = (found.pred_boxes.tensor > 30).min(1)[0]
        found.extra = flags.squeeze(-1) @ self.gains.type_as(flags)
        return found


def test_truths_as_numbers_and_steps_that_do_nothing(tmp_path):
    model, _ = exported(ComparesInPlace, tmp_path, "onnx")
    assert counts_found(model, tmp_path, [9]) == [9]


class EmptyResultOfItsOwn(Spots):
    """Its size is a tuple on one side, and a `torch.Size` on the other."""

    def finish(self, found, one):
        if len(found) == 0:
            return Instances((one["height"], one["width"]), **found.get_fields())
        return Instances(one["image"].shape[1:], **found.get_fields())


OPERATORS = [CachesBySize, RollsItsRows, AttendsAmongRows, ClearsADiagonal]


@pytest.mark.parametrize("cls", OPERATORS)
def test_the_graph_follows(cls):
    assert counts_traced(built(cls), (0, 1, 9), sizes=((48, 64), (64, 40))) == [0, 1, 9] * 2


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "openvino", "torchscript"])
@pytest.mark.parametrize("cls", OPERATORS)
def test_the_file_follows(cls, format, tmp_path):
    model, _ = exported(cls, tmp_path, format)
    assert counts_found(model, tmp_path, (0, 1, 9)) == [0, 1, 9]


def test_sizes_of_either_kind_keep_both_sides(tmp_path):
    _, manifest = exported(EmptyResultOfItsOwn, tmp_path)
    assert [one["handling"] for one in manifest.branches] == ["conditional"]


class Suppresses(Spots):
    def finish(self, found, one):
        return found[batched_nms(found.pred_boxes.tensor, found.scores, found.pred_classes, 0.1)]


def test_a_patched_method_with_a_tensors_name_leaves_nms_its_stand_in(monkeypatch):
    monkeypatch.setattr(ImageList, "to", lambda self, *_: self)
    assert counts_traced(built(Suppresses), [30])[0] in range(2, 30)


class FailsInAComprehension(Spots):
    def finish(self, found, one):
        found.extra = torch.tensor([score.numpy().sum() for score in found.scores])
        return found


def test_the_suggested_stand_in_is_for_the_users_function():
    with pytest.raises(d2trace.TraceError) as raised:
        d2trace.trace(built(FailsInAComprehension))
    assert "def stand_in(self, found, one)" in str(raised.value)
    assert "_d2trace" not in str(raised.value)
