"""Judges an fp32 export: every image must agree, within rounding."""

from dataclasses import replace
from typing import Any

import numpy as np

from d2trace.errors import VerificationError
from d2trace.signature import Signature
from d2trace.verify.cases import Mismatch, Trial
from d2trace.verify.expected import Expected
from d2trace.verify.judges.compare import Verdict, compare, is_left_to_chance


class ExactJudge:
    def __init__(self, signature: Signature, thresholds: dict[str, float]) -> None:
        self.signature, self.rows = signature, signature.names("detection")
        self.thresholds = {name.removeprefix("fixed_"): v for name, v in thresholds.items()}
        self.verdicts: list[Verdict] = []

    def weigh(self, trial: Trial) -> int:
        thresholds = dict(self.thresholds)
        if trial.case.threshold is not None:
            thresholds["score"] = trial.case.threshold
        verdict = compare(trial.expected, trial.found, self.rows, thresholds, trial.rerun)
        if verdict.problem and (broken := _not_finite(trial.expected)):
            raise VerificationError(
                f"the model itself gives NaN or infinity in {broken}, on {trial.case}\n"
                "  Check its weights: training may have diverged."
            )
        if verdict.problem and self._agrees_under_noise(trial):
            matching = verdict.matching
            verdict = Verdict(matching, max(len(matching.missing), len(matching.extra)))
        if verdict.problem:
            raise Mismatch(
                "the export does not find what detectron2 finds\n"
                f"  on {trial.where}: {verdict.problem}",
                trial.case,
            )
        self.verdicts.append(verdict)
        return len(verdict.matching.pairs)

    def _agrees_under_noise(self, trial: Trial) -> bool:
        """Where ties leave eager's own result to chance, the image is compared with them broken."""
        if (noisy := trial.noisy()) is None:
            return False
        if not is_left_to_chance(trial.expected, trial.found, self.rows, trial.rerun):
            return False
        others = [replace(one, noisy=lambda: None) for one in noisy if one.slot == trial.slot]
        for other in others:
            self.weigh(other)
        return all(other.expected.sides == trial.expected.sides for other in others)

    def report(self) -> dict[str, Any]:
        matchings = [verdict.matching for verdict in self.verdicts]
        report: dict[str, Any] = {
            "threshold_flips": sum(verdict.flips for verdict in self.verdicts),
            "tied_pixels": sum(m.tied_pixels for m in matchings),
        }
        if self.rows:
            report["score_error"] = max(m.score_error for m in matchings)
            if not any(m.by_mask for m in matchings):
                report["box_error"] = max(m.box_error for m in matchings)
        if any(spec.kind == "mask" for spec in self.signature.outputs):
            report["mask_iou"] = min(m.mask_iou for m in matchings)
        return report


def _not_finite(expected: Expected) -> str:
    floats = {name: array for name, array in expected.outputs.items() if array.dtype.kind == "f"}
    return " and ".join(name for name, array in floats.items() if not np.isfinite(array).all())
