"""From what a detectron2 model returns to the graph's named tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.rewrites.bit_masks import outlines
from d2trace.errors import TraceError
from d2trace.models.structures import Boxes, Instances
from d2trace.signature import IMAGE, KNOWN_OUTPUTS, PROPOSALS

_RENAMED = {
    "pred_boxes": "boxes",
    "pred_classes": "classes",
    "pred_masks": "masks",
    "pred_keypoints": "keypoints",
    "scores": "scores",
    "features": "features",
}
_INTERMEDIATE = ("pred_keypoint_heatmaps",)
_RESERVED = (IMAGE, PROPOSALS, *KNOWN_OUTPUTS)


def instances_in(result: Any) -> Instances | None:
    if isinstance(result, Instances):
        return result
    if not isinstance(result, Mapping):
        raise TraceError(
            f"the model returns a {type(result).__name__} for each image\n"
            '  Return a dict, as in {"instances": found}.'
        )
    return result.get("instances", result.get("proposals"))


def detection_outputs(found: Instances, boxes_follow_masks: bool) -> dict[str, Tensor]:
    """Every field, one row for each detection. The user's own fields keep their names.

    With `boxes_follow_masks`, a box that is all zeros becomes the outline of its mask.
    """
    outputs: dict[str, Tensor] = {}
    for name, value in found.get_fields().items():
        if name not in _INTERMEDIATE:
            own = f"field_{name}" if name in _RESERVED else name
            outputs.update(named_tensors(_RENAMED.get(name, own), value))
    if "boxes" not in outputs and isinstance(found.get_fields().get("proposal_boxes"), Boxes):
        outputs["boxes"] = outputs.pop("proposal_boxes")
    if "scores" not in outputs and "objectness_logits" in outputs:
        outputs["scores"] = outputs["objectness_logits"].sigmoid()
    if "scores" not in outputs:
        raise TraceError("the detections have no `scores` field\n  Set one before returning them.")
    outputs.setdefault("classes", torch.zeros_like(outputs["scores"], dtype=torch.int64))
    if "masks" in outputs:
        outputs["masks"] = _binary(outputs["masks"])
        if (boxes := outputs.get("boxes")) is None:
            outputs["boxes"] = outlines(outputs["masks"])
        elif boxes_follow_masks and boxes.shape[1] == 4:
            blank = (boxes.abs() @ boxes.new_ones(4, 1)) == 0
            outputs["boxes"] = torch.where(blank, outlines(outputs["masks"]), boxes)
    elif "boxes" not in outputs:  # as of a text spotter, whose curves are a field of its own
        outputs["boxes"] = torch.zeros(outputs["scores"].shape[0], 4)
    return in_order(outputs)


def in_order(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {**{name: outputs[name] for name in KNOWN_OUTPUTS if name in outputs}, **outputs}


def image_outputs(result: Any, taken: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that describe the whole image. The user's own keys keep their names."""
    if isinstance(result, Instances):
        return {}
    used = {*_RESERVED, *(name.partition(".")[0] for name in taken)}
    outputs: dict[str, Tensor] = {}
    for name, value in result.items():
        if name == "sem_seg":
            outputs["semantic"] = value.argmax(0).int()
        elif name == "panoptic_seg":
            outputs["panoptic"] = value[0].int()
        elif value is not instances_in(result):
            outputs.update(named_tensors(f"image_{name}" if name in used else str(name), value))
    return outputs


def named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """A dataclass, dict or tuple gives an output for each tensor in it, named `name.member`."""
    members: Mapping[Any, Any]
    if isinstance(tensor := getattr(value, "tensor", value), Tensor):
        yield name, tensor
        return
    if isinstance(value, Instances):
        members = value.get_fields()
    elif is_dataclass(value):
        members = {entry.name: getattr(value, entry.name) for entry in fields(value)}
        members = {**members, **getattr(value, "__dict__", {})}
    elif isinstance(value, Mapping):
        members = value
    elif isinstance(value, (list, tuple)):
        members = dict(zip(getattr(value, "_fields", range(len(value))), value))
    elif value is None:
        members = {}
    else:
        raise TraceError(
            f"the result {name!r} is a {type(value).__name__}, and a graph can only return tensors"
            "\n  Store it as a tensor, or a dataclass, dict or tuple of tensors, or leave it out."
        )
    for member, inner in members.items():
        yield from named_tensors(f"{name}.{member}", inner)


def _binary(masks: Tensor) -> Tensor:
    if masks.ndim != 3:
        raise TraceError(
            "the model returns masks that are not pasted into the image\n"
            "  Pass its results through detectron2's `detector_postprocess`."
        )
    if masks.dtype == torch.bool:
        return masks
    return masks.float() > 0.5
