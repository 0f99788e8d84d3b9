"""Judges a part's export: arrays within rounding, and lists of boxes as detections are."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from d2trace.capture.part.arguments import IMAGE_INDEX, tensors_of
from d2trace.errors import VerificationError
from d2trace.manifest import Side
from d2trace.runtime.detections import Detections
from d2trace.verify.cases import Jitter
from d2trace.verify.detector.reading import WithScores
from d2trace.verify.expected import Expected
from d2trace.verify.judges.compare import compare
from d2trace.verify.judges.matching import array_problem

Arrays = dict[str, np.ndarray]
_RENAMED = {"pred_boxes": "boxes", "proposal_boxes": "boxes", "scores": "scores"}
_RENAMED |= {"pred_classes": "classes", "pred_keypoints": "keypoints", "boxes": "boxes"}


class PartResult(NamedTuple):
    values: Arrays | list[Arrays]  # a list has those of each image
    sides: frozenset[Side]


class PartJudge:
    def __init__(self, thresholds: dict[str, float]) -> None:
        self.thresholds, self.varied = thresholds, False

    def weigh(self, trial: Any) -> int:
        inputs = {name: tensor.numpy() for name, tensor in tensors_of(trial.case.call).items()}
        found = trial.found
        if problem := _problem(trial.expected.values, found, inputs, self.thresholds, trial.rerun):
            raise VerificationError(
                "the export does not give what the part gives\n"
                f"  on {trial.case}, run by {trial.route}: {problem}\n  Nothing was published."
            )
        self.varied |= any(one.size and np.ptp(one.astype(float)) > 0 for one in found.values())
        return sum(one.size for one in found.values())

    def report(self) -> dict[str, Any]:
        if not self.varied:
            raise VerificationError(
                "the part gave only empty or constant results, which prove nothing\n"
                "  Pass --sample-image with a picture in which the model finds something, or lower "
                "--score-threshold."
            )
        return {}


def _problem(
    expected: Any, found: Arrays, inputs: Arrays, thresholds: dict[str, float], rerun: Any
) -> str | None:
    if isinstance(expected, dict):
        problem, rows = (
            _arrays_problem(expected, found),
            {one.shape[:1] for one in expected.values()},
        )
        if not (problem and expected.keys() >= {"boxes", "scores"} and len(rows) == 1):
            return problem
        # A detector's rows, among which ties decide.
        return _problem(
            [expected], _with_owners(found), inputs, thresholds, partial(_listed, rerun)
        )
    found = dict(found)
    counts = [len(next(iter(one.values()))) for one in expected]
    owners = found.pop(IMAGE_INDEX, np.repeat(np.arange(len(counts)), counts))
    for name in expected[0].keys() - found.keys():  # a field that the part only hands back
        whole = np.concatenate([one[name] for one in expected])
        if any(key.endswith(name) and np.array_equal(whole, inputs[key]) for key in inputs):
            found[name] = whole
    if any(len(rows) != len(owners) for rows in found.values()) or (owners >= len(counts)).any():
        return "the outputs' rows do not fit the images"
    for image, wanted in enumerate(expected):
        got = {name: rows[owners == image] for name, rows in found.items()}
        if wanted.keys() != got.keys() or "boxes" not in map(_RENAMED.get, wanted):
            problem = (
                _arrays_problem(wanted, got) if counts[image] or (owners == image).any() else None
            )
        else:  # ties may change the order of boxes, and which of them are kept
            detections = _detections(Detections, got)
            problem = compare(
                _detections(WithScores, wanted),
                detections,
                list(detections.outputs),
                thresholds,
                partial(_witness, rerun, image),
            ).problem
        if problem:
            return f"image {image + 1}: {problem}"
    return None


def _with_owners(found: Arrays) -> Arrays:
    return {**found, IMAGE_INDEX: np.zeros(len(found.get("boxes", ())), int)}


def _listed(rerun: Any, jitter: Jitter) -> PartResult:
    return (result := rerun(jitter))._replace(values=[result.values])


def _witness(rerun: Any, image: int, jitter: Jitter) -> Expected:
    return _detections(WithScores, rerun(jitter).values[image])


def _arrays_problem(wanted: Arrays, got: Arrays) -> str | None:
    if wanted.keys() != got.keys():
        return f"outputs: {sorted(got)}, not {sorted(wanted)}"
    return next(filter(None, (array_problem(n, wanted[n], got[n]) for n in wanted)), None)


def _detections(cls: Any, fields: Arrays) -> Any:
    outputs = {_RENAMED.get(name, f"field {name}"): rows for name, rows in fields.items()}
    if "objectness_logits" in fields:
        outputs.setdefault("scores", np.exp(-np.logaddexp(0, -fields["objectness_logits"])))
    detections = cls((1, 1), outputs)
    if "pred_keypoint_heatmaps" in fields:
        detections.heatmaps = torch.tensor(fields["pred_keypoint_heatmaps"])
    return detections
