"""Judges an int8 or fp16 export by its mean loss: for each output, and then for each class, case
and slot of a batch, so that many good results cannot hide a broken few. Nor can one way of
running the file hide another: each mean is that of the worst route."""

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from d2trace.errors import VerificationError
from d2trace.signature import Signature
from d2trace.verify.cases import Trial
from d2trace.verify.judges.compare import output_problem
from d2trace.verify.judges.losses import changes, loss_in_words, losses

DEFAULT_MAX_LOSS = 0.15
_SPREAD = 3  # standard errors that chance may add to the mean of a small group
_ALL = ""


class LossyJudge:
    def __init__(self, signature: Signature, precision: str, max_loss: float | None) -> None:
        self.signature, self.precision = signature, precision
        self.limit = DEFAULT_MAX_LOSS if max_loss is None else max_loss
        # By output and group, and then by route.
        self.values: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(dict)
        self.classes: dict[str, str] = {}  # the group of each class that was measured
        self.class_names: list[str] = []
        self.changes: dict[str, Counter[str]] = defaultdict(Counter)  # by route

    def weigh(self, trial: Trial) -> int:
        expected, found = trial.expected, trial.found
        if problem := output_problem(expected, found) or _not_finite(trial) or _unfiltered(trial):
            raise VerificationError(
                f"the {self.precision} export is broken\n  on {trial.where}: {problem}"
            )
        self.class_names = expected.labels.class_names
        groups = [f"on {trial.where}", f"in image {trial.slot + 1} of each call"]
        if (threshold := trial.case.threshold) is not None:
            # Clear of the threshold, the two sides keep about as many detections.
            clear = [int((one.scores > threshold * 1.5).sum()) for one in (expected, found)]
            for count, other in zip(clear, (found, expected)):
                kept = min(count, len(other))
                lost = [0.0] * kept + [1.0] * (count - kept)
                if lost:
                    self._add("the number of detections", groups[0], trial.route, *lost)
            if trial.route in self.values.get(("boxes", _ALL), ()):
                return 0  # this image has been measured at its own threshold
        self.changes[trial.route].update(changes(expected, found))
        measured = list(losses(expected, found))
        for output, value, label in measured:
            own = [] if label is None else [self._class_group(output, label, expected)]
            for group in (_ALL, *groups, *own):
                self._add(output, group, trial.route, value)
        return sum(loss.output == "boxes" for loss in measured) // 2

    def _add(self, output: str, group: str, route: str, *values: float) -> None:
        self.values[output, group].setdefault(route, []).extend(values)

    def _class_group(self, output: str, label: int, expected: Any) -> str:
        semantic = output == "semantic regions"
        names = expected.labels.semantic_names if semantic else self.class_names
        name = names[label] if 0 <= label < len(names) else str(label)
        group = f"for class {name}"
        if not semantic:
            self.classes[name] = group
        return group

    def report(self) -> dict[str, Any]:
        means = {
            key: max(float(np.mean(values)) for values in by_route.values())
            for key, by_route in self.values.items()
        }
        overall = {output: mean for (output, group), mean in means.items() if group == _ALL}
        overall.pop("semantic regions", None)  # only there to be judged by class
        failing = [(mean, output, _ALL) for output, mean in overall.items() if mean > self.limit]
        failing = failing or [
            (mean, output, group)
            for (output, group), mean in means.items()
            if group != _ALL and mean > self._allowed(self.values[output, group])
        ]
        if failing:
            mean, output, group = max(failing)
            cases = [(v, key[1]) for key, v in means.items() if key[0] == output and key[1]]
            worst = max(one for one in cases if one[1].startswith("on "))
            where = "" if group else f"  It loses most {worst[1]}: {worst[0]:.3f}\n"
            raise VerificationError(
                f"{self.precision} loses too much in {' '.join([output, group]).strip()}: "
                f"{mean:.3f} (limit {self.limit})\n"
                f"  On average, {loss_in_words(output, mean)}.\n{where}"
                f"  Use fp32, or pass --max-loss {min(mean + 0.005, 1):.2f}."
            )
        by_class = {
            name: max(mean for (_, key), mean in means.items() if key == group)
            for name, group in self.classes.items()
        }
        report = {"loss": overall, "class_loss": by_class, "max_loss": self.limit}
        if "boxes" in overall:
            report["changes"] = dict(
                max(self.changes.values(), key=lambda n: n["missed"] + n["added"])
            )
        if unseen := [name for name in self.class_names if name not in by_class]:
            some = ", ".join(unseen[:5]) + (f" and {len(unseen) - 5} more" * (len(unseen) > 5))
            report["not_covered"] = [f"the classes that no image showed with confidence: {some}"]
        return report

    def _allowed(self, by_route: dict[str, list[float]]) -> float:
        count = max(map(len, by_route.values()))
        return self.limit + _SPREAD * math.sqrt(max(self.limit * (1 - self.limit), 0) / count)


def _unfiltered(trial: Trial) -> str | None:
    """Whether the export ignores a moved threshold that the model follows."""
    threshold = trial.case.threshold
    if threshold is None or (trial.expected.scores <= threshold).any():
        return None
    below = int((trial.found.scores < threshold - 1e-3).sum())
    if threshold == 1:
        below = len(trial.found)
    return f"it keeps {below} detections below the threshold" if below else None


def _not_finite(trial: Trial) -> str | None:
    for name, values in trial.found.outputs.items():
        eager = trial.expected.outputs.get(name, np.zeros(0))
        if not np.isfinite(values).all() and np.isfinite(eager).all():
            return f"{name}: holds NaN or infinity"
    return None
