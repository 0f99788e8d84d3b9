"""From what a detectron2 model returns to the graph's named tensors."""

from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from d2trace.errors import TraceError

ORDER = ("boxes", "scores", "classes", "mask_probs", "masks", "keypoints", "features")
_RENAMED = {
    "pred_boxes": "boxes",
    "pred_classes": "classes",
    "pred_masks": "masks",
    "pred_keypoints": "keypoints",
}
_INTERMEDIATE = ("pred_keypoint_heatmaps",)
_RESERVED = ("image", "proposals", "semantic", "panoptic", "segments", "num_detections")


def instances_in(result: Any) -> Instances | None:
    if isinstance(result, Instances):
        return result
    return result.get("instances", result.get("proposals"))


def detection_outputs(found: Instances) -> dict[str, Tensor]:
    """Every field, one row for each detection. The user's own fields keep their names."""
    fields = {}
    for name, value in found.get_fields().items():
        if name in _INTERMEDIATE:
            continue
        tensor = value if isinstance(value, Tensor) else getattr(value, "tensor", None)
        if not isinstance(tensor, Tensor):
            raise TraceError(
                f"the field {name!r} of the detections is a {type(value).__name__}, and a graph "
                "can only return tensors\n  Store it as a tensor, or remove it before returning."
            )
        output = _RENAMED.get(name, name)
        if output in fields or output in _RESERVED or name in ("mask_probs", *_RENAMED.values()):
            output = f"field_{name}"
        fields[output] = tensor
    if "boxes" not in fields and isinstance(found.get_fields().get("proposal_boxes"), Boxes):
        fields["boxes"] = fields.pop("proposal_boxes")
    if "scores" not in fields and "objectness_logits" in fields:
        fields["scores"] = fields["objectness_logits"].sigmoid()
    if "scores" not in fields:
        raise TraceError("the detections have no `scores` field\n  Set one before returning them.")
    fields.setdefault("classes", torch.zeros_like(fields["scores"], dtype=torch.int64))
    if "masks" in fields:
        fields["masks"] = _binary(fields["masks"])
    if "boxes" not in fields:
        if "masks" not in fields:
            raise TraceError("the detections have neither `pred_boxes` nor `pred_masks`")
        fields["boxes"] = _outlines(fields["masks"])
    return in_order(fields)


def in_order(fields: dict[str, Tensor]) -> dict[str, Tensor]:
    return {**{name: fields[name] for name in ORDER if name in fields}, **fields}


def image_outputs(result: Any) -> dict[str, Tensor]:
    """The tensors that describe the whole image. The user's own keys keep their names."""
    if isinstance(result, Instances):
        return {}
    outputs = {}
    for name, value in result.items():
        if name == "sem_seg":
            outputs["semantic"] = value.argmax(0).int()
        elif name == "panoptic_seg":
            outputs["panoptic"] = value[0].int()
        elif isinstance(value, Tensor):
            outputs[f"image_{name}" if name in (*ORDER, *_RESERVED) else name] = value
        elif value is not instances_in(result):
            raise TraceError(
                f"the result {name!r} is a {type(value).__name__}, and a graph can only return "
                "tensors\n  Return it as a tensor, or as a field of the detections."
            )
    return outputs


def _binary(masks: Tensor) -> Tensor:
    if masks.ndim != 3:
        raise TraceError(
            "the model returns masks that are not pasted into the image\n"
            "  Pass its results through detectron2's `detector_postprocess`."
        )
    if masks.dtype == torch.bool:
        return masks
    return masks.float() > 0.5


def _outlines(masks: Tensor) -> Tensor:
    """Boxes for models that predict masks alone."""
    edges = []
    for axis in (1, 2):
        covered = masks.float().amax(axis)
        place = torch.arange(covered.shape[1]).float()
        high = (covered * (place + 1)).amax(1)
        edges.append((torch.where(covered > 0, place, high[:, None]).amin(1), high))
    (left, right), (top, bottom) = edges
    return torch.stack([left, top, right, bottom], 1)
