"""The forms in which models give their results."""

import torch

import d2trace
from d2trace.verify.scenes import scenes
from tests.capture.own_code.following import counts_found, exported
from tests.capture.own_code.models import Spots, built, spots
from tests.capture.own_code.test_loops import covered
from tests.parity import as_predictor, assert_same


class OneDict(Spots):
    def forward(self, inputs):
        return {"instances": self.detect(inputs[0])}


def test_a_model_that_returns_one_dict(tmp_path):
    model, _ = exported(OneDict, tmp_path)
    assert counts_found(model, tmp_path, (0, 4)) == [0, 4]


class ListsSegments(Spots):
    def forward(self, inputs):
        found, segments = self.detect(one := inputs[0]), []
        ids = torch.zeros(8, 8, dtype=torch.int32)
        for mask, label in zip(covered(found), found.pred_classes.tolist()):
            if (mask & (ids == 0)).sum() > 1:
                segments.append(
                    {"id": len(segments) + 1, "isthing": label < 2, "category_id": label}
                )
                ids[mask & (ids == 0)] = len(segments)
        ids = ids[torch.arange(one["height"]) // 8][:, torch.arange(one["width"]) // 8]
        return [{"instances": found, "panoptic_seg": (ids, segments)}]


def test_segments_that_a_loop_lists():
    predictor = as_predictor(d2trace.trace(model := built(ListsSegments)))
    for count in (0, 1, 9):
        assert assert_same(model, spots(count), found := predictor(spots(count))) == count
        assert min(count, 2) <= len(found.segments) <= count
        assert sum(one["area"] for one in found.segments) == (found.panoptic > 0).sum()


def test_a_try_with_random_weights_keeps_near_the_sizes_of_its_config():
    sides = [min(one.shape[:2]) for one in scenes({}, None, 3, False, near=128).values()]
    assert min(sides) == 32 and 128 < max(sides) < 200
