"""Ordinary code of public projects that torch's tracer or exporters do not take as it is."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import d2trace
from tests.capture.own_code.following import counts_found, counts_traced, exported
from tests.capture.own_code.models import Spots, built, spots
from tests.parity import as_predictor, assert_same


class Weighted(Spots):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)

    def scored(self, found):
        found.scores = found.scores * self.head(found.pred_boxes.tensor / 30).sigmoid().mean(1)
        return found


class NormalizesItsWeight(Weighted):
    def finish(self, found, one):
        for _ in range(2):
            self.head.weight.data = F.normalize(self.head.weight.data, dim=1)
            found = self.scored(found)
        return found


class ClampsItsWeight(Weighted):
    def finish(self, found, one):
        if len(found) == 0:
            return found
        self.head.weight.data.clamp_(-0.1, 0.1)
        return self.scored(found)


class HalvesItsWeight(Weighted):
    def finish(self, found, one):
        self.head.weight.data = self.head.weight.data / 2
        return self.scored(found)


class ClampsAfterUse(Weighted):
    def finish(self, found, one):
        found = self.scored(found)
        self.head.weight.clamp_(-0.1, 0.1)
        return found


class ClampsInACrowd(Weighted):
    def finish(self, found, one):
        if len(found) > 40:
            self.head.weight.clamp_(-0.1, 0.1)
        return self.scored(found)


class LearnsFromTheImage(Weighted):
    def finish(self, found, one):
        self.head.bias.data = self.head.bias.data * 0 + found.scores.sum()
        return self.scored(found)


class KeepsTheOldValues(Weighted):
    def finish(self, found, one):
        old = self.head.bias.data
        self.head.bias.data = torch.ones(2)
        found.scores = found.scores * old.sum()
        return found


@pytest.mark.parametrize("cls", [NormalizesItsWeight, ClampsItsWeight])
def test_a_write_to_a_weight_that_a_second_call_does_not_change(cls):
    model = built(cls)
    before = model.head.weight.clone()
    graph = d2trace.trace(model)
    assert torch.equal(model.head.weight, before) and "copy_" not in graph.code
    assert counts_traced(model, (0, 4, 4)) == [0, 4, 4]


@pytest.mark.parametrize(
    ("cls", "how"),
    [
        (HalvesItsWeight, "`head.weight` anew in each call"),
        (ClampsAfterUse, "`head.weight` anew in each call"),
        (ClampsInACrowd, "`head.weight` for some images only"),
        (LearnsFromTheImage, "`head.bias` with values that depend on the image"),
        (KeepsTheOldValues, "`head.bias` and goes on to use its old values"),
    ],
)
def test_any_other_write_to_a_weight_is_refused(cls, how):
    with pytest.raises(d2trace.TraceError, match=how):
        d2trace.trace(built(cls))


class SmallGaps(Spots):
    def finish(self, found, one):
        (whole,) = one["image"].float().chunk(1, dim=0)
        grid = torch.tensor([one["height"], one["width"]])
        grid //= 8
        cells = one["width"] - 70
        cells //= 3
        found.extra = found.scores.data * whole.mean() + grid.prod() + cells
        return found


def test_one_chunk_and_floor_division_in_place(tmp_path):
    model, _ = exported(SmallGaps, tmp_path, "onnx")
    assert counts_found(model, tmp_path, (0, 5)) == [0, 5]


class Halves(Spots):
    def finish(self, found, one):
        image = one["image"].float()
        left, right = torch.cat([image, image.flip(1) / 2], 2).chunk(2, dim=-1)
        size = one["height"] // 48, one["width"]
        corners = F.interpolate((left * right)[None], size, mode="bilinear", align_corners=True)
        found.extra = found.scores * corners.mean() / 100
        return found


def test_equal_chunks_and_aligned_corners_at_free_sizes():
    assert min(counts_traced(built(Halves), [20], sizes=((48, 64), (96, 32)))) > 1


class StopsInADebugger(Spots):
    def finish(self, found, one):
        if found.scores.sum() > 40:
            print("so many?")
            breakpoint()
        if found.scores.sum() < 0:
            sys.exit(1)
        return found


def test_a_side_that_stops_the_program_is_a_check():
    predictor = as_predictor(d2trace.trace(built(StopsInADebugger)))
    assert len(predictor(spots(30))) == 30
    with pytest.raises(Exception, match=r"sum\(\) > 40"):
        predictor(spots(48))


class InfersASize(Spots):
    def finish(self, found, one):
        corners = found.pred_boxes.tensor.repeat(1, 2)[:, :4].reshape(len(found) * 2, -1, 1)
        found.extra = corners[1::2].sum((1, 2))
        return found


def test_a_reshape_to_minus_one_fails_only_where_torch_does():
    assert counts_traced(model := built(InfersASize), (1, 7)) == [1, 7]
    with pytest.raises(Exception, match="assertion|0 elements"):
        as_predictor(d2trace.trace(model))(spots(0))


class ResizesRowsAsChannels(Spots):
    """With too many paths to keep the sides for no rows."""

    def finish(self, found, one):
        steps = []
        for _ in range(7):
            found = found[found.scores > 0.1]
            if len(found):
                planes = F.interpolate(found.scores[None, :, None, None], (2, 3), mode="bilinear")
                steps.append(planes.sum())
        found.extra = found.scores * sum(steps)
        return found


@pytest.mark.slow
def test_a_side_that_also_runs_on_no_rows_may_resize_them_as_channels():
    assert counts_traced(built(ResizesRowsAsChannels), (0, 4)) == [0, 4]


class ShiftsWindows(Spots):
    """With the arithmetic on sizes that window attention has."""

    def finish(self, found, one):
        _, height, width = one["image"].shape
        x = F.pad(one["image"].float(), (0, (7 - width % 7) % 7, 0, (7 - height % 7) % 7))
        _, height, width = x.shape
        windows = x.view(3, height // 7, 7, width // 7, 7).permute(1, 3, 2, 4, 0).reshape(-1, 49, 3)
        batch = int(windows.shape[0] / (height * width / 7 / 7))
        x = windows.cumsum(1).view(batch, height // 7, width // 7, 7, 7, -1).transpose(2, 3)
        x = x.reshape(batch, height, width, -1).roll((3, 3), (1, 2))
        found.extra = found.scores * x[0, :9, :9].mean()
        return found


def test_padding_to_whole_windows():
    assert min(counts_traced(built(ShiftsWindows), [20], sizes=((48, 64), (56, 40)))) > 1


class CurvesOnly(Spots):
    def finish(self, found, one):
        found.curves = found.pred_boxes.tensor.repeat(1, 2)
        found.remove("pred_boxes")
        return found


@pytest.mark.slow
def test_detections_with_neither_boxes_nor_masks(tmp_path):
    exported(CurvesOnly, tmp_path)
    found = d2trace.load(tmp_path)(spots(5))
    assert found.outputs["curves"].any(1).tolist() == [True] * 5 and not found.boxes.any()


class FlagOfASize(Spots):
    def finish(self, found, one):
        image, is_wide = one["image"].float()[None], one["width"] > one["height"]
        small = F.interpolate(image, (5, 5), mode="bilinear", align_corners=is_wide)
        found.extra = found.scores * small.mean()
        return found[found.scores.topk(min(2, len(found)), 0, one["width"] < 50).indices]


def test_an_option_that_is_computed_from_a_size():
    assert counts_traced(built(FlagOfASize), [20], sizes=((48, 64), (64, 48))) == [2, 2]


@pytest.mark.slow
def test_both_values_of_such_an_option_are_compared(tmp_path):
    model, manifest = exported(FlagOfASize, tmp_path, "onnx", samples=(20,))
    assert len([line for line in manifest.verification["forced"] if "where it is" in line]) == 4
    image = spots(20, 64, 48)
    assert assert_same(model, image, d2trace.load(tmp_path)(image)) == 2
