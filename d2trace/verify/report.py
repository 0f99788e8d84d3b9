"""A verification report in words."""

from collections.abc import Collection
from typing import Any

from d2trace.verify.judges.losses import loss_in_words

AFTER_A_LOSS = (
    "before you ship, run d2trace eval on labelled images; if it loses too much there, export in "
    "fp32, or have d2trace tune keep to a budget"
)


def describe(report: dict[str, Any] | None, told: Collection[str] = ()) -> str:
    """`told` are the notes that the user has seen already."""
    if report is None:
        return "NOT verified"
    cases = report.get("images", ())
    if "calls" in report:
        where = ": " + "; ".join(dict.fromkeys(call["name"] for call in report["calls"]))
    else:
        sizes = ", ".join(dict.fromkeys("{}x{}".format(*case["size"]) for case in cases))
        where = f" {len(cases)} images ({sizes})"
    lines = [f"verified against {report['reference']} on{where}"]
    lines += [*filter(None, [changes_in_words(report)]), *findings(report)]
    lines += [AFTER_A_LOSS] * ("loss" in report)
    for route in report.get("routes", ())[1:]:
        count = sum(route in case["routes"] for case in cases)
        share = f" on {count} of them" if count < len(cases) else ""
        lines.insert(1, f"as run by {report['routes'][0]}, and by {route}{share}")
    if "provider" in report:
        lines.insert(1, "on {device}, by {provider}, in {precision}".format_map(report))
    lines += [f"note: {note}" for note in report["notes"] if note not in told]
    lines += [f"no image reached {side}" for side in report.get("forced", ())]
    lines += [f"not covered: {gap}" for gap in report.get("not_covered", ())]
    return "\n  ".join(lines)


def changes_in_words(report: dict[str, Any]) -> str:
    """Empty but for a lossy export that finds objects."""
    words = "it misses {missed} of the model's {confident} confident detections, and adds {added}"
    return words.format_map(report["changes"]) if "changes" in report else ""


def findings(report: dict[str, Any]) -> list[str]:
    """How close the two sides came."""
    if "calls" in report:
        return [f"{sum(call['values'] for call in report['calls']):,} values agree"]
    lines = []
    if losses := report.get("loss"):
        lines.append("on average, " + ", ".join(loss_in_words(*one) for one in losses.items()))
        largest, by_class = max(losses.values()), report.get("class_loss")
        lines.append(f"the largest loss is {largest:.3f} (limit {report['max_loss']})")
        if by_class:
            worst = max(by_class, key=by_class.get)
            lines[-1] += f"; the class that loses most is {worst}, with {by_class[worst]:.3f}"
    elif "score_error" in report:
        boxes = "paired by mask, as the model gives no boxes"
        if "box_error" in report:
            boxes = f"boxes within {report['box_error']:.1g} px"
        masks = f", mask IoU at least {report['mask_iou']:.4f}" if "mask_iou" in report else ""
        lines.append(
            f"{report['detections']} detections agree: {boxes}, "
            f"scores within {report['score_error']:.1g}{masks}"
        )
    else:
        lines.append("every output for the whole image agrees")
    if report.get("threshold_flips"):
        lines.append(f"{report['threshold_flips']} more sat on a threshold, and flipped")
    if report.get("tied_pixels"):
        lines.append(
            f"{report['tied_pixels']} pixels or keypoints were ties, and went the other way"
        )
    return lines
