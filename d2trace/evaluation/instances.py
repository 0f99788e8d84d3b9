"""Detections in detectron2's own structures."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from d2trace.evaluation.structures import Rows, grouped, members
from d2trace.runtime.detections import Detections

if TYPE_CHECKING:
    from detectron2.structures import Instances

LOGITS = "sem_seg_logits"  # an output that keeps `sem_seg` as the model gives it


class Kinds(NamedTuple):
    """What makes the structures: of an image size, of a tensor, and of an array."""

    instances: Callable[[tuple[int, int]], Any]
    boxes: Callable[[Any], Any]
    tensor: Callable[[np.ndarray], Any]

    @classmethod
    def of_detectron2(cls) -> "Kinds":
        """Tensors are copies: COCOEvaluator shifts keypoints in place."""
        import torch
        from detectron2.structures import Boxes, Instances, RotatedBoxes

        return cls(
            Instances, lambda t: (RotatedBoxes if t.shape[1] == 5 else Boxes)(t), torch.tensor
        )

    def tensors(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        return {name: self.tensor(values) for name, values in arrays.items()}


def to_instances(found: Detections) -> "Instances":
    """What `DefaultPredictor(...)(image)["instances"]` holds, in tensors of its own.

    A field that held several tensors comes back as `Rows`. What describes the whole image is in
    `to_outputs`.
    """
    return _instances(found, Kinds.of_detectron2())


def _instances(found: Detections, kinds: Kinds) -> Any:
    instances = kinds.instances(found.image_size)
    instances.pred_boxes = kinds.boxes(kinds.tensor(found.boxes))
    fields = {
        "scores": found.scores,
        "pred_classes": found.classes.astype("int64"),
        "pred_masks": found.masks,
        "pred_keypoints": found.keypoints,
        "features": found.features,
    }
    for name, values in fields.items():
        if values is not None:
            instances.set(name, kinds.tensor(values))
    for name, group in grouped(kinds.tensors(found.extras)).items():
        instances.set(name, Rows(group) if isinstance(group, dict) else group)
    return instances


def to_outputs(found: Detections) -> dict[str, Any]:
    """One image's dict, as a detectron2 model returns it.

    An artifact keeps only each pixel's best class, so `sem_seg` is one-hot rather than logits.
    Its `argmax(0)` is the same.
    """
    return outputs_in(found, Kinds.of_detectron2())


def outputs_in(found: Detections, kinds: Kinds) -> dict[str, Any]:
    outputs: dict[str, Any] = dict(members(kinds.tensors(found.image_extras)))
    if "boxes" in found.outputs:
        outputs["instances"] = _instances(found, kinds)
    if "objectness_logits" in found.extras and not found.classes.any():  # as an RPN alone gives
        outputs["proposals"] = proposals = _instances(found, kinds)
        proposals.proposal_boxes = proposals.pred_boxes
    if LOGITS in outputs:
        outputs["sem_seg"] = outputs.pop(LOGITS)
    elif found.semantic is not None:
        count = max(len(found.labels.semantic_names), int(found.semantic.max()) + 1)
        one_hot = np.zeros((count, *found.image_size), np.uint8)
        np.put_along_axis(one_hot, found.semantic[None], 1, 0)
        outputs["sem_seg"] = kinds.tensor(one_hot)
    if found.panoptic is not None:
        segments = [dict(segment) for segment in found.segments or ()]
        listed = segments if "segments" in found.outputs else None
        outputs["panoptic_seg"] = (kinds.tensor(found.panoptic), listed)
    return outputs
