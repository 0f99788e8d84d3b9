"""A small detector for each kind of inference code that users write.

They live outside the test files, whose code pytest rewrites.
"""

import copy
import math

import numpy as np
import torch
from detectron2.layers import batched_nms
from detectron2.structures import Boxes, Instances
from torch import nn
from torch.nn import functional as F

from d2trace.manifest import Labels
from d2trace.models.info import InputRule, ModelInfo


class Spots(nn.Module):
    """Finds each bright cell of 8 x 8 pixels near the corner, so a test decides how many."""

    def forward(self, inputs):
        return [{"instances": self.finish(self.detect(one), one)} for one in inputs]

    def detect(self, one):
        cells = F.avg_pool2d(one["image"].float().mean(0)[None, None], 8)[0, 0, :8, :8] / 255
        rows, columns = torch.arange(cells.shape[0])[:, None], torch.arange(cells.shape[1])
        cells = cells * (0.9 + 0.1 * torch.sin(rows * 1.7 + columns * 0.61))  # no ties
        place = (cells > 0.5).nonzero()
        corner = place.flip(1) * 8.0
        found = Instances((one["height"], one["width"]))
        found.pred_boxes = Boxes(torch.cat([corner, corner + 12], 1))
        found.scores = cells[place[:, 0], place[:, 1]]
        found.pred_classes = place[:, 1] % 3
        return found

    def finish(self, found, one):
        return found


def built(cls):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = cls().eval()
    model.d2trace_info = ModelInfo(InputRule("RGB"), Labels(["a", "b", "c"]))
    return model


def spots(count, height=48, width=64):
    """An image in which `Spots` finds `count` things."""
    cells = np.zeros((height // 8) * (width // 8), np.uint8)
    cells[np.random.default_rng(count).permutation(len(cells))[:count]] = 255
    image = np.kron(cells.reshape(height // 8, -1), np.ones((8, 8), np.uint8))
    return image[..., None].repeat(3, 2)


class InWindows(Spots):
    """As a Swin does, it pads to whole windows, and cuts back only if it has padded."""

    def finish(self, found, one):
        found.extra = found.scores * windows_of(one["image"][None] / 255, 7)[0, 0, 0, 0]
        return found


def windows_of(planes, size):
    height, width = planes.shape[2:]
    below, right = -height % size, -width % size
    planes = F.pad(planes, (0, right, 0, below)).roll(3, 2)
    planes = planes[..., :height, :width] if below + right > 0 else planes - 0.125
    return planes + torch.ones(height, width)


class SizesInTensors(Spots):
    def finish(self, found, one):
        image = one["image"].float()[None]
        levels = [image, F.avg_pool2d(image, 2)]
        shapes = torch.as_tensor([level.shape[-2:] for level in levels], dtype=torch.long)
        starts = torch.cat((shapes.new_zeros((1,)), shapes.prod(1).cumsum(0)[:-1]))
        flat = torch.cat([level.flatten(2) for level in levels], 2)
        total = flat[..., starts[1] :].amax()
        for part, (height, width) in zip(flat.split([h * w for h, w in shapes], 2), shapes):
            rows = torch.linspace(0.5, height - 0.5, height)
            total = total + (part.reshape(3, height, width).amax((0, 2)) * rows).amax() / int(width)
        found.extra = found.scores * total
        return found


class SizesAsNumbers(Spots):
    def finish(self, found, one):
        height, width = one["height"], one["width"]
        cells = math.ceil(height / 32) + int(width * 0.7) + float(height) / width
        found = copy.deepcopy(found)
        found.extra = found.scores * cells * torch.linspace(-1, 1, width).abs().mean()
        return found


class Pooled(Spots):
    def finish(self, found, one):
        image = one["image"].float()[None] / 255
        pooled = [F.adaptive_avg_pool2d(image, 5), F.adaptive_max_pool2d(image, (3, 7))]
        found.extra = found.scores[:, None] * torch.cat([part.flatten() for part in pooled])
        return found


class Peaks(Spots):
    def finish(self, found, one):
        ramp = torch.arange(9.0).reshape(1, 1, 3, 3) * 0.0371 + 0.1  # its top is in a corner
        heat = F.interpolate(ramp + (one["image"].amax() > 255), scale_factor=4, mode="bilinear")
        heat = F.interpolate(heat, (one["height"], one["width"]), mode="bilinear")
        tops = heat == F.max_pool2d(heat, 7, 1, 3)
        found.extra = found.pred_classes + tops[0, 0, -8:, -10:].sum()
        return found


class CountFromData(Spots):
    def finish(self, found, one):
        found = found[batched_nms(found.pred_boxes.tensor, found.scores, found.pred_classes, 0.1)]
        count = (found.scores > 0.85).sum().clamp(max=7)
        return found[found.scores.topk(count)[1]]


class KernelEach(Spots):
    def finish(self, found, one):
        count, image = len(found), one["image"].float()[None] / 255
        kernels = (found.pred_boxes.tensor[:, :3] / 50 - 0.5).reshape(count, 3, 1, 1)
        if count > 0:
            maps = F.conv2d(image, kernels)
            maps = F.conv2d(maps, found.scores.reshape(-1, 1, 1, 1), groups=count)
            found.extra = maps[0].amax((1, 2))
        return found


class Noisy(Spots):
    def finish(self, found, one):
        found.extra = found.scores[:, None] * torch.randn(5) + torch.rand((5,))
        torch.randn(len(found), 4)  # as a sampler draws for a step that it does not take
        return found


class Crowded(Spots):
    """The sides differ only where there are more than 30."""

    def finish(self, found, one):
        if len(found) > 30:
            found = found[found.pred_classes != 1]
            found.scores = found.scores * 0.5
        return found


class Guarded(Spots):
    """An early return with careless empty tensors, a cap, and a filter behind a test."""

    def finish(self, found, one):
        if len(found) == 0:
            nothing = Instances(found.image_size)
            nothing.scores = nothing.pred_classes = torch.tensor([])
            nothing.pred_boxes = Boxes(torch.tensor([]))
            return nothing
        found.scores = found.scores / found.scores.max()
        count = len(found)
        if count > 10 > 0:
            least, _ = torch.kthvalue(found.scores, count - 10 + 1)
            found = found[torch.nonzero(found.scores >= least.item()).squeeze(1)]
        wide = found.pred_boxes.tensor[:, 0] > 0
        if not wide.all():
            found = found[wide]
        return found


class WritesOnOneSide(Spots):
    def finish(self, found, one):
        boxes = found.pred_boxes.tensor
        if found.scores.sum() > 4 and one["width"] > 10:
            boxes[:, 2] += 3
            found.scores[found.pred_classes == 0] = 0.25
        elif len(found):
            boxes[0, 3] = boxes[0, 3] + 5
        found.extra = found.scores * (2 if len(found) > 3 else 3)
        return found


class EmptySideInPython(Spots):
    """It has too many paths to keep them all, but one side is only for no rows."""

    def is_for_a_step(self, found):
        return len(found)

    def finish(self, found, one):
        steps = []
        for _ in "8 rounds":  # no graph can go through a text, so they are written out
            found = found[found.scores > 0.1]
            if self.is_for_a_step(found):  # refused
                steps.append(0.95)
        for step in steps:
            found.scores = found.scores * step
        return found


class ClassByClass(Spots):
    def finish(self, found, one):
        parts = [found[:0]]
        for label in range(2):
            keep = found.pred_classes == label
            if keep.any():
                parts.append(found[keep])
        found = Instances.cat(parts)
        if (found.scores > 0.85).sum() == 0:
            return found[:0]
        return found


class NeverEmpty(EmptySideInPython):
    def detect(self, one):
        image = one["image"].clone()
        image[:, :8, :8] = 255
        return super().detect({**one, "image": image})


class NeverEmptyWithAThreshold(NeverEmpty):
    def __init__(self):
        super().__init__()
        self.nms_thresh, self.score_thr = 0.5, 0.1

    def finish(self, found, one):
        return super().finish(found[found.scores > self.score_thr], one)


class NeverEmptyWithoutABranch(NeverEmptyWithAThreshold):
    def finish(self, found, one):
        return found[found.scores > self.score_thr]


class TwoGuardedThresholds(NeverEmptyWithAThreshold):
    def finish(self, found, one):
        found = found[found.scores > self.score_thr]
        if len(found) == 0:
            return found
        found = found[found.scores > self.nms_thresh]
        if len(found) == 0:
            return found
        return found[found.scores.argsort(descending=True)]


class FallsBackAfterALoop(Spots):
    """Once no round has found a row it keeps one, which the side with rows would not."""

    def finish(self, found, one):
        parts = []
        for label in range(8):
            keep = (found.pred_classes == label) & (found.scores > 0.501)
            if keep.any():
                parts.append(found[keep])
        return Instances.cat(parts) if parts else found[:1]


class SureOrNone(Spots):
    def sure(self, found):
        if (found.scores > 0.98).any():
            return found[found.scores > 0.98]
        return None

    def finish(self, found, one):
        sure = self.sure(found)
        if sure is None and one["width"] > 60:
            return found[:3]
        return sure or found


class StopsALoop(Spots):
    def finish(self, found, one):
        for cut in (0.98, 0.9, 0.8):
            kept = found[found.scores > cut]
            if len(kept) > 4:
                break
        return kept


class RaisesInAHelper(Spots):
    def few(self, found):
        if len(found) > 30:
            raise ValueError("too many")
        return found[found.scores.argsort()]

    def finish(self, found, one):
        notes = {"gain": 1.0}
        try:
            notes["gain"] = 0.9
            if len(found) > 0:
                found = self.few(found)
                notes["gain"] = found.scores.max()
        except ValueError:
            found = found[:7]
        finally:
            found.extra = found.scores * notes["gain"]
        return found


class ListOnOneSide(Spots):
    def finish(self, found, one):
        steps = []
        if len(found) > 30:
            steps.append(0.5)
        for step in steps:
            found.scores = found.scores * step
        return found


class TextOnOneSide(Spots):
    def finish(self, found, one):
        kept, order = found[found.scores > 0.85], "score"
        if len(kept) == len(found):
            order = "class"
        kept.extra = kept.scores if order == "score" else kept.pred_classes.float()
        return kept


class SetsThroughAClosure(Spots):
    def finish(self, found, one):
        scale = 1.0

        def halve():
            nonlocal scale
            scale = 0.5

        if len(found) > 30:
            halve()
        found.scores = found.scores * scale
        return found


class KeyOnOneSide(Spots):
    def finish(self, found, one):
        more = {}
        if len(found) > 30:
            more["scores"] = found.scores / 2
        found.scores = more.get("scores", found.scores)
        return found


class CrowdedInPython(EmptySideInPython):
    def is_for_a_step(self, found):
        return len(found) > 30


class AllKept(EmptySideInPython):
    """The test holds for no rows, but not only then."""

    def is_for_a_step(self, found):
        return len(found[found.scores > 0.85]) == len(found)


class EmptySideBranchesAgain(Spots):
    """The side for no rows cannot be traced, and is more than one case."""

    def finish(self, found, one):
        if (found.scores > 0.98).any():
            return found
        return self.fallback(found, one)

    def fallback(self, found, one):
        if one["width"] == 1280:  # refused
            return None
        return found


class FieldOnOneSide(Spots):
    def finish(self, found, one):
        if len(found) > 30:  # refused
            found.extra = found.scores
        return found


class Unreachable(Spots):
    def finish(self, found, one):
        if found.scores.sum() > 1000:
            found.scores = found.scores / 2
            if found.scores.sum() > 500 and found.scores.max() > 0.1:
                found.scores = found.scores - 0.125
        return found


class CapsAtFifty(Spots):
    """Forcing the test is not enough: the side needs as many rows as the test promises."""

    def finish(self, found, one):
        found = found[found.pred_classes != 2]
        if len(found) > 50:
            found = found[found.scores.topk(50).indices]
        return found


class CannotBeForced(Spots):
    def finish(self, found, one):
        found = found[found.pred_classes != 2]
        if found.scores.sum() > 1000:
            found.scores = found.scores * found.scores[60]
        return found


class Checks(Spots):
    def finish(self, found, one):
        if (found.pred_boxes.tensor[:, 1] == 40).any() and one["height"] == 48:
            raise ValueError("something in the last row")
        return found


class ShapesAndTruths(Spots):
    """Reductions that ONNX's exporter gets wrong for no rows, and tests on whole shapes."""

    def describe(self, found, image):
        small = F.interpolate(F.max_pool2d(image[None], 2), scale_factor=2.0)[0]
        if small.shape[-2:] != image.shape[-2:]:
            small = F.pad(small, (0, image.shape[2] % 2, 0, image.shape[1] % 2))
        scale = 2 if all(side > 40 for side in image.shape[1:]) else 1
        flags = [(found.scores > 0.9).any(), (found.scores > 0.85).all()]
        return torch.stack([*flags, (small - image).amax() * scale > 300]).float()

    def forward(self, inputs):
        found = self.detect(inputs[0])
        return [{"instances": found, "flags": self.describe(found, inputs[0]["image"].float())}]


class ManyObstacles(Spots):
    def finish(self, found, one):
        found.extra = torch.rand(len(found))  # obstacle
        found.scores = found.scores * sum([0.5] * len(found))  # obstacle
        found.scores = torch.from_numpy(np.sqrt(found.scores.numpy()))  # obstacle
        while found.scores.sum() > 3:  # obstacle
            found.scores = found.scores / 2
        return found


class Broken(Spots):
    def finish(self, found, one):
        return (
            found.pred_boxes.tensor @ torch.ones(5, 5) if torch.compiler.is_exporting() else found
        )
