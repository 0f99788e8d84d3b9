"""Which judge weighs the trials of an artifact."""

from typing import Any, Protocol

from d2trace.manifest import Manifest
from d2trace.signature import Signature
from d2trace.verify.cases import Trial
from d2trace.verify.judges.exact import ExactJudge
from d2trace.verify.judges.lossy import LossyJudge


class Judge(Protocol):
    def weigh(self, trial: Trial) -> int:
        """How many detections were compared. Raises if this trial alone condemns the export."""

    def report(self) -> dict[str, Any]:
        """The figures over all trials. Raises if they are not good enough."""


def judge_for(manifest: Manifest, max_loss: float | None = None) -> Judge:
    signature = Signature.of(manifest)
    if manifest.precision == "fp32":
        return ExactJudge(signature, manifest.thresholds)
    return LossyJudge(signature, manifest.precision, max_loss)
