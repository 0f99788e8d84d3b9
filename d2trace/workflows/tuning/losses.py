"""How much a candidate loses against the model as trained, and how sure that figure is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from d2trace.evaluation.tasks import TASKS, scores_of
from d2trace.evaluation.truth import Truth

Results = list[dict[str, Any]]
_MOST_GROUPS = 20
_SUBJECTS = {"APs": "small objects", "APm": "medium objects", "APl": "large objects"}
# Student's t at 97.5%, for 1 to 19 degrees of freedom.
_STUDENT = [12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23]
_STUDENT += [2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10, 2.09]
# Of the AP of one class or size. A few objects make it noisy, so up to one standard error is
# forgiven, but never so much that half of it is gone.
_USUAL_SHARE, _GREATEST_SHARE = 0.2, 0.5
_SLIGHT = 2  # points, which are no collapse however low the AP was


class Loss(NamedTuple):
    """In points; a gain is negative. `low` and `high` bound a 95% interval."""

    before: float
    lost: float
    error: float
    low: float
    high: float


# By task, and then its metric, such as "AP"; a size, such as "APs"; or a class, as in "AP-cat".
Losses = dict[str, dict[str, Loss]]


def subject_of(metric: str) -> str:
    return _SUBJECTS.get(metric) or metric.partition("-")[2] or "all"


def worst_of(losses: Losses) -> Loss:
    """The overall loss of the task that may have lost the most."""
    return max(_overall(losses), key=lambda loss: loss.lost + loss.error)


def _overall(losses: Losses) -> list[Loss]:
    return [by_metric[TASKS[task].metric] for task, by_metric in losses.items()]


class Yardstick:
    """Compares on the images `ids`. Errors come from a jackknife over groups of images."""

    def __init__(self, truth: Truth, ids: Sequence[int], baseline: Results) -> None:
        self.truth, self.ids = truth, ids
        self._groups = [set(ids[n::_MOST_GROUPS]) for n in range(min(len(ids), _MOST_GROUPS))]
        self._baseline = self._figures(baseline)

    @property
    def has_objects(self) -> bool:
        overall = [self._baseline[task, TASKS[task].metric][0] for task in self.truth.tasks]
        return not np.isnan(overall).any()

    def losses(self, results: Results) -> Losses:
        """A class or a size with no objects is left out."""
        losses: Losses = {task: {} for task in self.truth.tasks}
        for (task, metric), figures in self._figures(results).items():
            if (before := self._baseline.get((task, metric))) is None:
                continue
            whole, *partial = before - figures
            if np.isnan(whole):
                continue
            count = len(partial)
            # NaN for a class that one group of images holds alone: then nothing is known.
            error = float(np.nan_to_num(np.sqrt((count - 1) * np.var(partial)), nan=100))
            reach = _STUDENT[count - 2] * error
            low, high = max(whole - reach, before[0] - 100), min(whole + reach, before[0])
            losses[task][metric] = Loss(*map(float, (before[0], whole, error, low, high)))
        return losses

    def worst(self, results: Results) -> Loss:
        return worst_of(self.losses(results))

    def _figures(self, results: Results) -> dict[tuple[str, str], np.ndarray]:
        """Each on all the images, and then without each group."""
        figures: dict[tuple[str, str], np.ndarray] = {}
        for task in self.truth.tasks:
            matches = scores_of(self.truth, results, task, ids=self.ids)
            runs = [matches.ap(without) for without in (set(), *self._groups)]
            figures |= {(task, m): np.array([run[m] for run in runs], float) for m in runs[0]}
        return figures


def objection(losses: Losses, budget: float, with_margin: bool) -> str:
    """Empty if there is none. `with_margin` adds one standard error to the overall loss."""
    if any(loss.lost + loss.error * with_margin > budget for loss in _overall(losses)):
        return "over budget"
    for task, by_metric in losses.items():
        for metric, loss in by_metric.items():
            if _collapses(loss, budget):
                left = loss.before - loss.lost
                what = f"{TASKS[task].title} of {subject_of(metric)}"
                return f"{what} falls from {loss.before:.0f} to {left:.0f}"
    return ""


def _collapses(loss: Loss, budget: float) -> bool:
    share = min(_USUAL_SHARE * loss.before + loss.error, _GREATEST_SHARE * loss.before)
    return loss.lost > max(share, budget, _SLIGHT)
