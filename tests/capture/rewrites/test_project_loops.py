"""The stand-ins for loops over segments and masks, against the loops."""

import importlib
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks
from torch.nn import functional as F

import d2trace
from d2trace.capture.rewrites import bit_masks, mask_classification, panoptic_deeplab
from d2trace.capture.rewrites.registry import rewrites_applied
from d2trace.models.config import placeholders
from tests.query_models import queries


def blobs(seed, planes, size=(30, 41)):
    noise = torch.randn(1, planes, 5, 6, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(noise, size, mode="bilinear")[0]


@pytest.mark.parametrize("count", [0, 12])
def test_boxes_around_masks(count):
    masks = BitMasks((blobs(0, 12) > torch.arange(12)[:, None, None] / 3)[:count])
    wanted = masks.get_bounding_boxes().tensor
    assert torch.equal(bit_masks.bounding_boxes(masks).tensor, wanted)
    assert not count or (wanted[0].any() and not wanted[-1].any())


@pytest.mark.parametrize("cut", [0.5, 0.0])
def test_the_merge_of_queries(cut):
    model, kinds = queries(cut=cut), defaultdict(int)
    trials = [(blobs(n, 9, (5, 5))[:, 0] * 2 - n % 5, blobs(n + 50, 9) * 5 - 3) for n in range(40)]
    wanted = [model.panoptic_inference(*trial) for trial in trials]
    with rewrites_applied(model):
        got = [model.panoptic_inference(*trial) for trial in trials]
    for (ids, listed), (our_ids, rows) in zip(wanted, got):
        table = [[*s.values(), -1, int((ids == s["id"]).sum())] for s in listed]
        assert torch.equal(our_ids, ids) and rows.tolist() == table
        kinds[min(len(listed), 3)] += 1
    assert len(kinds) == 4


def test_a_merge_that_differs_is_left_alone():
    def replaced(model):
        return sorted(entry.name for entry in mask_classification.loops_of(model))

    assert replaced(queries()) == ["Queries.panoptic_inference"]
    assert replaced(queries(cut=0.6)) == []


@pytest.mark.parametrize("format", [pytest.param("graphmodule", marks=pytest.mark.slow), "onnx"])
def test_a_model_of_queries_exports(format, tmp_path):
    d2trace.export(queries(), tmp_path, format=format)
    report = d2trace.load(tmp_path).manifest.verification
    assert report["images"][-1]["name"] == "blank" and "segment" not in str(report["not_covered"])
    found = d2trace.load(tmp_path)(np.random.default_rng(0).integers(0, 256, (50, 70, 3), "uint8"))
    assert len(found.segments) > 1 and len(found) and set(found.classes) <= {0, 1}
    assert found.outputs["small_masks"].shape[1:] == (10, 14) and found.masks.shape[1:] == (50, 70)


@pytest.fixture
def deeplab(monkeypatch):
    """Only its training code needs panopticapi."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    if "panopticapi" not in sys.modules:
        placeholders.do_without("panopticapi")
    return importlib.import_module("detectron2.projects.panoptic_deeplab.post_processing")


@pytest.mark.parametrize("seed", range(6))
def test_panoptic_deeplabs_vote(deeplab, seed):
    size = (30, 41) if seed % 2 else (6, 7)  # few pixels tie more often
    labels = blobs(seed, 5, size).argmax(0)[None]
    things = (labels >= 2).long()
    owners = (blobs(seed + 9, 7, size).argmax(0) + 1) * things * (seed > 0)
    arguments = labels, owners, things, 1000, [2, 3, 4], labels.numel() // 5, -1
    wanted = deeplab.merge_semantic_and_instance(*arguments)
    assert torch.equal(panoptic_deeplab.vote(*arguments), wanted) and len(wanted.unique()) > 1
