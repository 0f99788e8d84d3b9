"""A loop over a fixed number of queries stays a loop where it cannot be written out."""

import pytest
import torch

import d2trace
from tests.capture.own_code.following import counts_found, counts_traced, exported
from tests.capture.own_code.models import Spots, built, spots

SLOTS = 12


def slots(found):
    """The best scores and their classes, filled up with zeros."""
    scores, order = torch.cat([found.scores, torch.zeros(SLOTS)]).topk(SLOTS)
    return scores, torch.cat([found.pred_classes, torch.zeros(SLOTS).long()])[order]


class Segments(Spots):
    """Things and stuff have other keys, as in detectron2's own merge."""

    def forward(self, inputs):
        (one,) = inputs
        scores, classes = slots(found := self.detect(one))
        ids, listed, of_class = torch.zeros(one["height"], one["width"]).int(), [], {}
        for slot in range(SLOTS):
            label = classes[slot].item()
            if scores[slot] > 0.5 and label not in of_class:
                of_class[label] = len(listed) + 1
                ids[slot] = of_class[label]
                listed.append(
                    {"id": len(listed) + 1, "isthing": True, "category_id": label}
                    | {"score": scores[slot].item(), "instance_id": slot}
                )
        for label in found.pred_classes.unique().tolist():
            ids[SLOTS + label] = len(listed) + 1
            listed.append({"id": len(listed) + 1, "isthing": False, "category_id": label, "a": 1})
        return [{"instances": found, "panoptic_seg": (ids, self.finish(listed, one))}]


class ReadsItsSegments(Segments):
    def finish(self, listed, one):
        return [segment for segment in listed if segment.get("score", 1) > 0.9]


class Filters(Spots):
    def finish(self, found, one):
        scores, classes = slots(found)
        rows = [n for n, label in enumerate(classes.tolist()) if label != 1]
        found.extra = found.scores * scores[rows].sum()
        return found


class ChangesWhatItGoesThrough(Spots):
    def finish(self, found, one):
        limits, passed = [0.1] * SLOTS, []
        for n, limit in enumerate(limits):
            if found.scores.sum() > limit:
                passed.append(n)
                limits[-1] = 99.0
        found.extra = found.scores * len(passed)
        return found


def test_a_filter_on_a_fixed_number_of_rows():
    assert counts_traced(built(Filters), (0, 3, 17)) == [0, 3, 17]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["graphmodule", "onnx"])
def test_segments_of_two_kinds_from_a_fixed_number_of_slots(format, tmp_path):
    model, manifest = exported(Segments, tmp_path, format, samples=(9,))
    assert [one["handling"] for one in manifest.branches].count("loop") == 2
    assert counts_found(model, tmp_path, (0, 1, 17)) == [0, 1, 17]
    rows = d2trace.load(tmp_path)(spots(17)).outputs["segments"]
    assert (
        rows[:, 1].tolist() == [1, 1, 1, 0, 0, 0] and (rows[:, 3] < 0).tolist() == [0] * 3 + [1] * 3
    )


@pytest.mark.slow
@pytest.mark.parametrize("cls", [ReadsItsSegments, ChangesWhatItGoesThrough])
def test_what_such_a_loop_cannot_hold_is_refused(cls):
    with pytest.raises(d2trace.TraceError, match="test_fixed_loops.py"):
        d2trace.trace(built(cls))
