"""A verification report in words."""

from collections.abc import Collection
from typing import Any


def describe(report: dict[str, Any] | None, told: Collection[str] = ()) -> str:
    """`told` are the notes that the user has seen already."""
    if report is None:
        return "NOT verified"
    lines = _of_a_part(report) if "calls" in report else _of_a_model(report)
    cases = report.get("images", ())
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


def _of_a_part(report: dict[str, Any]) -> list[str]:
    cases = "; ".join(dict.fromkeys(call["name"] for call in report["calls"]))
    values = sum(call["values"] for call in report["calls"])
    return [f"verified against {report['reference']} on: {cases}", f"{values:,} values agree"]


def _of_a_model(report: dict[str, Any]) -> list[str]:
    images = report["images"]
    sizes = ", ".join(dict.fromkeys("{}x{}".format(*image["size"]) for image in images))
    lines = [f"verified against {report['reference']} on {len(images)} images ({sizes})"]
    if "loss" in report:
        loss = ", ".join(f"{name} {value:.3f}" for name, value in report["loss"].items())
        lines.append(
            f"loss over {report['detections']} detections: {loss} (limit {report['max_loss']})"
        )
        if by_class := report.get("class_loss"):
            worst = max(by_class, key=by_class.get)
            lines.append(f"the class that loses most: {worst}, {by_class[worst]:.3f}")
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
