"""On a plateau, rounding decides many things at once. That passes, and a real fault does not.

In most tests the "export" is a twin of the model, whose level layer is disturbed by rounding.
"""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import d2trace
from d2trace.capture.rewrites.selection import top
from d2trace.manifest import Manifest, TensorSpec
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.detections import Detections
from d2trace.runtime.images.reading import read_image
from d2trace.signature import KNOWN_OUTPUTS
from d2trace.verify.cases import Case
from d2trace.verify.detector.reference import Reference
from d2trace.verify.detector.suite import DetectorSuite
from d2trace.verify.driver import Verifier
from d2trace.verify.judges.compare import compare
from d2trace.verify.recorded.recording import _recalled
from d2trace.verify.routes import Route
from tests.families import build
from tests.formats.passes.graphs import graph_of, run_passes
from tests.toy import toy

IMAGE = read_image(DEMO_IMAGE)[::4, ::4]
SMALL = ["TEST.DETECTIONS_PER_IMAGE", "10", "INPUT.MIN_SIZE_TEST", "96"]


def levelled(model, layer, level, seed):
    """A copy, in which `level` flattens the output of `layer` but for some rounding."""

    def hook(_module, _args, values):
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(seed))
        values = level(values)
        return values + noise * 2e-7 * values.abs().clamp(min=1)

    model = copy.deepcopy(model)
    model.get_submodule(layer).register_forward_hook(hook)
    return Reference(model)


def problem(reference, found, **changes):
    """Against eager, and then against what a record would hold of it. The two must agree."""
    outputs = {name: changes.get(name, np.copy)(value) for name, value in found.outputs.items()}
    found, expected = Detections(found.image_size, outputs), reference(IMAGE)
    rows, record = [n for n in outputs if KNOWN_OUTPUTS[n][0] == "detection"], {}

    def rerun(jitter):
        record[tuple(jitter)] = _recalled(witness := reference(IMAGE, jitter=jitter))
        return witness

    if (text := compare(expected, found, rows, {}, rerun).problem) is None:
        assert record, "the two sides did not differ"
        recalled = _recalled(expected)
        assert compare(recalled, found, rows, {}, lambda j: record.get(j, recalled)).problem is None
    return text


@pytest.fixture(scope="module")
def demo():
    return d2trace.build_model("demo", overrides=SMALL)


def test_mask_probabilities_level_at_one_half(demo):
    level = lambda logits: logits.clamp(min=0)  # noqa: E731
    reference, twin = (levelled(demo, "roi_heads.mask_head.predictor", level, n) for n in (0, 1))
    found = twin(IMAGE)
    assert problem(reference, found) is None
    assert "masks" in problem(reference, found, masks=lambda masks: np.roll(masks, 2, 2))
    assert "masks" in problem(reference, found, masks=np.zeros_like)


def test_probabilities_that_leave_the_plateau_are_wrong(demo):
    reference = levelled(demo, "roi_heads.mask_head.predictor", torch.zeros_like, 0)
    expected = reference(IMAGE)
    rows = {name: value for name, value in expected.outputs.items() if name != "masks"}
    for level, is_right in ((0.5, True), (0.49, False)):
        probs = np.full((len(expected), 28, 28), level, np.float32)
        found = Detections(expected.image_size, {**rows, "mask_probs": probs})
        verdict = compare(expected, found, [], {}, lambda j: reference(IMAGE, jitter=j))
        assert (verdict.problem is None) == is_right


@pytest.mark.parametrize(
    ("logits", "threshold"),
    [([3.0, 0, 0, 0], 0.5), ([0.0, 0, 0, 0], 0.25)],
    ids=["at NMS and top-k", "at the threshold too"],
)
def test_level_scores(demo, logits, threshold):
    level = lambda values: torch.tensor(logits).expand_as(values)  # noqa: E731
    reference, twin = (
        levelled(demo, "roi_heads.box_predictor.cls_score", level, n) for n in (0, 1)
    )
    for one in (reference, twin):
        one.model.roi_heads.box_predictor.test_score_thresh = threshold
    found = twin(IMAGE)
    assert problem(reference, found) is None
    assert problem(reference, found, boxes=lambda boxes: boxes + 1)
    assert problem(reference, found[[*range(9), 0]])
    assert bool(problem(reference, found[:5])) == (threshold == 0.5)


def in_threes(logits):
    return logits[:, torch.arange(logits.shape[1]) // 3]


@pytest.mark.parametrize(
    ("family", "layer", "level", "output"),
    [
        ("semantic", "sem_seg_head.predictor", in_threes, "semantic"),
        ("panoptic", "sem_seg_head.predictor", in_threes, "panoptic"),
        ("panoptic", "roi_heads.mask_head.predictor", torch.zeros_like, "panoptic"),
    ],
)
def test_level_maps(family, layer, level, output):
    model = build(family, "MODEL.SEM_SEG_HEAD.NUM_CLASSES", "9")
    reference, twin = (levelled(model, layer, level, seed) for seed in (0, 1))
    found = twin(IMAGE)
    assert problem(reference, found) is None
    assert problem(reference, found, **{output: lambda labels: labels[::-1]})


def test_level_heat_maps_are_proven_from_the_record_too():
    model, layer = build("keypoint"), "roi_heads.keypoint_head.score_lowres"
    reference, twin = (levelled(model, layer, torch.ones_like, seed) for seed in (0, 1))
    found = twin(IMAGE)
    rerun = lambda jitter=None: _recalled(reference(IMAGE, jitter=jitter))  # noqa: E731
    assert np.abs(found.keypoints - rerun().keypoints).max() > 5
    assert compare(rerun(), found, [], {}, rerun).problem is None


@pytest.mark.parametrize(
    ("kept", "shift", "is_right"), [(8, 0, True), (8, 1, False), (2, 0, False)]
)
def test_a_flat_image_is_compared_under_grain(kept, shift, is_right):
    """All sixteen cells tie, and the export's rounding prefers those that eager leaves out."""
    model, flat = toy(), Case("flat", np.full((32, 32, 3), 200, np.uint8))
    model.test_topk_per_image, model.test_score_thresh = 8, 0.0
    reference, twin = Reference(model), copy.deepcopy(model)
    columns, rows = (reference(flat.image).boxes[:, 2:] // 8.5).astype(int).T
    nudge = torch.full((4, 4), 2e-6).index_put(
        (torch.tensor(rows), torch.tensor(columns)), torch.tensor(0.0)
    )
    nudge[0, 0] = -2e-6  # so that they are not the first eight either
    twin.cells.register_forward_hook(lambda _module, _args, values: values + nudge)

    def export(image):
        found = Reference(twin)(image)[: kept if (image == 200).all() else None]
        return Detections(found.image_size, {**found.outputs, "boxes": found.boxes + shift})

    outputs = tuple(
        TensorSpec(name, "", [], "detection") for name in ("boxes", "scores", "classes")
    )
    suite = DetectorSuite(Manifest("onnx", [], list(outputs)), reference, {})
    verifier = Verifier(suite, [Route("file", lambda: export)])
    judge, (trial,) = verifier.judge, verifier.trials(flat)
    with nullcontext() if is_right else pytest.raises(d2trace.VerificationError):
        judge.weigh(trial)
        assert [verdict.flips > 4 for verdict in judge.verdicts] == [False, True]


def test_the_stand_ins_top_k_takes_the_first_among_equals():
    class Best(nn.Module):
        def forward(self, image):
            values, indices, _ = top(image, 20)
            return {"values": values, "indices": indices}

    scores = torch.randint(-1, 2, (200,), generator=torch.Generator().manual_seed(0)).float()
    scores[150] = torch.nextafter(scores.max(), torch.tensor(2.0))
    graph = graph_of(Best(), scores, [0])
    assert run_passes(graph, ["ties_by_index"]) == ["ties_by_index"]
    for given in (scores, scores.clamp(max=0), scores - 5):
        values, indices = given.sort(descending=True, stable=True)
        assert torch.equal(graph(given)["indices"], indices[:20])
        assert torch.equal(graph(given)["values"], values[:20])
