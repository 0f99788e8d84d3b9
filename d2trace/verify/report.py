"""A verification report in words."""

from typing import Any


def describe(report: dict[str, Any] | None) -> str:
    if report is None:
        return "NOT verified"
    images = report["images"]
    sizes = ", ".join(dict.fromkeys("{}x{}".format(*image["size"]) for image in images))
    lines = [f"verified against {report['reference']} on {len(images)} images ({sizes})"]
    if "loss" in report:
        loss = ", ".join(f"{name} {value:.3f}" for name, value in report["loss"].items())
        lines.append(
            f"loss over {report['detections']} detections: {loss} (limit {report['max_loss']})"
        )
    elif "box_error" in report:
        masks = f", mask IoU at least {report['mask_iou']:.4f}" if "mask_iou" in report else ""
        lines.append(
            f"{report['detections']} detections agree: boxes within {report['box_error']:.1g} px, "
            f"scores within {report['score_error']:.1g}{masks}"
        )
    else:
        lines.append("every pixel's label agrees")
    if report.get("threshold_flips"):
        lines.append(f"{report['threshold_flips']} more sat on a threshold, and flipped")
    if report.get("tied_pixels"):
        lines.append(
            f"{report['tied_pixels']} pixels or keypoints were ties, and went the other way"
        )
    return "\n  ".join([*lines, *(f"note: {note}" for note in report["notes"])])
