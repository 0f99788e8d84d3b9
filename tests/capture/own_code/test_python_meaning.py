"""What Python does with a size, a count or a flag is in the graph, or is refused with its line.

The graphs are not verified here: capture alone must be right.
"""

import logging
import math
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from detectron2.modeling import StandardROIHeads
from detectron2.structures import Instances

import d2trace
from tests.capture.own_code.following import counts_found, counts_traced, exported
from tests.capture.own_code.models import Spots, built

SHARED, SEEN = {"gain": 1.0}, {}


def scaled(found, factor):
    found.scores = found.scores * factor
    return found


class NoneThenAFallback(Spots):
    def finish(self, found, one):
        chosen, sure = None, found.scores > 0.98
        if sure.any():
            chosen = found[sure]
        if chosen is None:
            chosen = found[:5]
        return chosen


class NoneInAnAttribute(Spots):
    def choose(self, found):
        self.chosen = None
        if (found.scores > 0.98).any():
            self.chosen = found[found.scores > 0.98]

    def finish(self, found, one):
        self.choose(found)
        return self.chosen if isinstance(self.chosen, Instances) else found[:5]


class FlagByIdentity(Spots):
    def finish(self, found, one):
        flag = len(found) > 10
        return scaled(found, 0.5 if flag is True else 0.9 if flag is False else 0.1)


class FlagsAsNumbers(Spots):
    def finish(self, found, one):
        votes = (
            bool(len(found) > 3) + bool((found.scores > 0.9).any()) - ((one["width"] > 70) & True)
        )
        return scaled(found, 0.25 + votes / 8)


class NegativeNumbers(Spots):
    def finish(self, found, one):
        spare = 20 - len(found) - one["width"]
        return scaled(found, 0.5 + (spare // 7 + spare % 5 + int(spare / 3)) / 200)


class Squeezes(Spots):
    def finish(self, found, one):
        return scaled(found, 0.5 + found.scores[:, None].squeeze().dim() / 4)  # refused


class CatchesItsOwnRaise(Spots):
    def finish(self, found, one):
        try:
            if len(found) > 10:
                raise LookupError
            factor = 0.9
        except LookupError:
            factor = 0.5
        return scaled(found, factor)


class Slotted:
    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 1.0


@dataclass
class Record:
    gain: float = 1.0


class WritesToObjects(Spots):
    def finish(self, found, one):
        notes = [SimpleNamespace(gain=1.0), Slotted(), Record()]
        if len(found) > 10:
            for note in notes:
                note.gain = 0.9
        return scaled(found, notes[0].gain * notes[1].gain * notes[2].gain)


class WritesToAGlobal(Spots):
    def finish(self, found, one):
        SHARED["gain"] = 1.0
        if len(found) > 10:
            SHARED["gain"] = 0.5
        return scaled(found, SHARED["gain"])


class ChainsAComparison(Spots):
    @torch.inference_mode()
    def finish(self, found, one):
        if 1 < len(found) <= 5 and 2 in found.pred_classes:
            found = super(ChainsAComparison, self).finish(found[len(found) - 2 :], one)  # noqa: UP008
        return found


class ChangesTheBest(Spots):
    def finish(self, found, one):
        if len(found):
            best = found.scores.argmax()
            found.scores[best] = found.scores[best] / 2
            found.scores[:1] -= 0.125
        return found


class WritesBeforeItRaises(Spots):
    def finish(self, found, one):
        try:
            found.scores *= 0.5
            if len(found) == 5:
                raise ValueError
        except ValueError:
            found = found[:2]
        return found


class MeanOfNothing(Spots):
    """The mean of no rows is NaN, which fails every comparison."""

    def finish(self, found, one):
        mean = found.scores[found.scores > 0.98].mean()
        votes = bool(mean > 0.5) + 2 * bool(mean <= 0.5) + 4 * math.isnan(number := mean.item())
        if not number > 0.5:
            votes += 8 if number <= 0.5 else 16
        return scaled(found, votes / 64 + max(0.25, number / 2))


class ChangesASlice(Spots):
    def finish(self, found, one):
        first = found[:2]  # refused
        first.scores *= 0.5
        return found


class SharesAfterAWrite(Spots):
    def finish(self, found, one):
        kept = found.scores
        if len(found) > 5:  # refused
            kept = found.scores[:3] + 0
            found.scores.mul_(0.75)
        found.scores.mul_(0.5)
        return scaled(found, kept.sum() / 9)


class LogsItsSize(Spots):
    def finish(self, found, one):
        logging.getLogger(__name__).debug(f"{one['width']} wide, {len(found)} found")
        return found


class SizeInAKey(Spots):
    def finish(self, found, one):
        return scaled(found, {"64x48": 0.5}.get(f"{one['width']}x{one['height']}", 1))  # refused


class SizeIsHashed(Spots):
    def finish(self, found, one):
        return scaled(found, {(48, 64): 0.5}.get((48, one["width"]), 1))  # refused


class RemembersACrowd(Spots):
    def __init__(self):
        super().__init__()
        self.gain = 1.0

    def finish(self, found, one):
        found = scaled(found, self.gain)
        if found.scores.sum() > 1000:
            self.gain = 0.5
        return found  # refused


class RemembersByName(RemembersACrowd):
    def finish(self, found, one):
        factor = getattr(self, "gain", 1)
        if found.scores.sum() > 1000:
            self.gain = 0.5
        return scaled(found, factor)  # refused


class KeepsALog(Spots):
    def __init__(self):
        super().__init__()
        self.reason, self.crowds = None, []

    def finish(self, found, one):
        if len(found) > 10:
            self.reason, SEEN["crowd"] = "crowded", len(found)
            self.crowds.append(len(found))
            found = found[:10]
        return found


FOLLOWED = [NoneThenAFallback, FlagByIdentity, FlagsAsNumbers, NegativeNumbers, WritesToObjects]
FOLLOWED += [WritesToAGlobal, LogsItsSize, CatchesItsOwnRaise, ChainsAComparison]
FOLLOWED += [ChangesTheBest, WritesBeforeItRaises, MeanOfNothing, KeepsALog, NoneInAnAttribute]


@pytest.mark.parametrize("cls", FOLLOWED)
def test_the_graph_does_what_python_does(cls):
    assert sum(counts_traced(built(cls), [0, 1, 2, 5, 11, 40], [(48, 64), (56, 80)])) > 10


@pytest.mark.parametrize(
    "cls",
    [
        SizeInAKey,
        SizeIsHashed,
        RemembersACrowd,
        RemembersByName,
        Squeezes,
        ChangesASlice,
        SharesAfterAWrite,
    ],
)
def test_what_no_graph_can_hold_is_refused_with_its_line(cls):
    with pytest.raises(d2trace.TraceError, match=r"test_python_meaning.py:\d+\n.*# refused"):
        d2trace.trace(built(cls))


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_the_mean_of_no_rows_is_nan_in_every_runtime(format, tmp_path):
    model, _ = exported(MeanOfNothing, tmp_path, format, verify=False)
    assert counts_found(model, tmp_path, [1, 40]) == [1, 40]


def test_a_file_opens_although_its_fractions_live_on_only_in_sums(tmp_path):
    exported(WritesToObjects, tmp_path, verify=False)
    assert torch.export.load(tmp_path / "model.pt2").module()(torch.zeros(9, 9, 3).byte())


def test_no_symbol_stays_in_a_global():
    d2trace.trace(built(WritesToAGlobal))
    assert type(SHARED["gain"]) is float


class LowersALimit(StandardROIHeads):
    def _forward_box(self, features, proposals):
        (found,) = super()._forward_box(features, proposals)
        if len(found) == 17:
            self.box_predictor.test_topk_per_image = 5
        return [found]


def test_state_that_only_detectron2_reads_is_refused_too():
    model = d2trace.build_model("demo")
    model.roi_heads.__class__ = LowersALimit
    with pytest.raises(d2trace.TraceError, match=r"(?s)`test_topk_per_image`.*meaning.py:\d+"):
        d2trace.trace(model)
