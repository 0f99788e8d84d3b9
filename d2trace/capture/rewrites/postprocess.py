"""Back to the image's own pixels: scaling boxes and keypoints, and pasting masks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.shapes import size_tensor, version_of
from d2trace.capture.rewrites.fixed_rows import Marked, packed
from d2trace.capture.rewrites.registry import rewrite
from d2trace.errors import TraceError
from d2trace.models.structures import Instances


@dataclass(frozen=True)
class _Pasting:
    probabilities: Tensor
    masks: Tensor
    boxes: Tensor
    versions: tuple[int, int]


def paste(probabilities: Tensor, boxes: Tensor, size: Any, threshold: float = 0.5) -> Tensor:
    """N x M x M probabilities as N x H x W masks. Bilinear sampling is two matrix products."""
    side = probabilities.shape[-1]

    def weights(pixels: Any, low: Tensor, high: Tensor) -> Tensor:
        place = (torch.arange(pixels).float() + 0.5 - low) / (high - low) * side - 0.5
        return (1 - (place[:, :, None] - torch.arange(side).float()).abs()).clamp(min=0)

    left, top, right, bottom = boxes.split(1, 1)
    rows = torch.bmm(weights(size[0], top, bottom), probabilities)
    return torch.bmm(rows, weights(size[1], left, right).transpose(1, 2)) >= threshold


@rewrite("detectron2.layers.mask_ops:paste_masks_in_image")
def paste_masks(masks: Tensor, boxes: Any, image_shape: Any, threshold: float = 0.5) -> Tensor:
    if threshold < 0:
        raise TraceError("soft masks cannot be pasted\n  Give paste_masks_in_image a threshold.")
    return paste(masks, getattr(boxes, "tensor", boxes), image_shape, threshold)


def unpasted_masks(found: Instances) -> Tensor | None:
    """The probabilities behind `pred_masks`, unless the model has since changed masks or boxes."""
    record = vars(found).get("_pasting")
    if record is None or not found.has("pred_masks") or not found.has("pred_boxes"):
        return None
    masks, boxes = found.pred_masks, found.pred_boxes.tensor
    same = masks is record.masks and boxes is record.boxes
    unchanged = same and record.versions == (version_of(masks), version_of(boxes))
    return record.probabilities if unchanged else None


@rewrite("detectron2.modeling.postprocessing:detector_postprocess")
def to_image_pixels(
    results: Instances, output_height: Any, output_width: Any, mask_threshold: float = 0.5
) -> Instances:
    size = output_height, output_width
    scale_y, scale_x = (
        size_tensor(wanted) / size_tensor(given) for wanted, given in zip(size, results.image_size)
    )
    found = Instances(size, **results.get_fields())
    boxes = found.get("pred_boxes" if found.has("pred_boxes") else "proposal_boxes")
    boxes.scale(scale_x, scale_y)
    boxes.clip(size)
    if isinstance(results.image_size, Marked):
        found = packed(found, results.image_size.valid & boxes.nonempty())
    else:
        found = found[boxes.nonempty()]
    if found.has("pred_keypoints"):
        factors = torch.stack([scale_x, scale_y, torch.ones_like(scale_x)])
        found.pred_keypoints = found.pred_keypoints * factors
    if found.has("pred_masks"):
        masks, corners = found.pred_masks, found.pred_boxes.tensor
        probabilities = masks[:, 0] if isinstance(masks, Tensor) else masks.tensor
        # Pasted for code that goes on to use the masks. If none does, it is dead and is dropped.
        found.pred_masks = pasted = paste(probabilities, corners, size, mask_threshold)
        if mask_threshold == 0.5:
            versions = version_of(pasted), version_of(corners)
            found._pasting = _Pasting(probabilities, pasted, corners, versions)
    return found
