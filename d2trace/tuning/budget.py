"""Whether a candidate's losses are acceptable."""

from d2trace.tuning.losses import Loss, Losses, subject_of

# Of the AP of one class or size. A few objects make it noisy, so up to one standard error is
# forgiven, but never so much that half of it is gone.
_USUAL_SHARE, _GREATEST_SHARE = 0.2, 0.5
_SLIGHT = 2  # points, which are no collapse however low the AP was


def objection(losses: Losses, budget: float, with_margin: bool) -> str:
    """Empty if there is none. `with_margin` adds one standard error to the overall loss."""
    overall = [by_metric["AP"] for by_metric in losses.values()]
    if any(loss.lost + loss.error * with_margin > budget for loss in overall):
        return "over budget"
    for task, by_metric in losses.items():
        for metric, loss in by_metric.items():
            if _collapses(loss, budget):
                left = loss.before - loss.lost
                return (
                    f"{task} AP of {subject_of(metric)} falls from {loss.before:.0f} to {left:.0f}"
                )
    return ""


def _collapses(loss: Loss, budget: float) -> bool:
    share = min(_USUAL_SHARE * loss.before + loss.error, _GREATEST_SHARE * loss.before)
    return loss.lost > max(share, budget, _SLIGHT)
