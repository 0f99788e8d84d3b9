"""Detections in detectron2's own structures."""

from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, RotatedBoxes

from d2trace.evaluation.structures import Rows, grouped, members
from d2trace.runtime.detections import Detections


def to_instances(found: Detections) -> Instances:
    """What `DefaultPredictor(...)(image)["instances"]` holds, in tensors of its own.

    A field that held several tensors comes back as `Rows`. What describes the whole image is in
    `to_outputs`.
    """
    boxes = torch.tensor(found.boxes)
    instances = Instances(found.image_size)
    instances.pred_boxes = RotatedBoxes(boxes) if boxes.shape[1] == 5 else Boxes(boxes)
    fields = {
        "scores": found.scores,
        "pred_classes": found.classes.astype("int64"),
        "pred_masks": found.masks,
        "pred_keypoints": found.keypoints,
        "features": found.features,
    }
    for name, values in fields.items():
        if values is not None:
            # A copy: COCOEvaluator shifts keypoints in place.
            instances.set(name, torch.tensor(values))
    for name, group in grouped(_tensors(found.extras)).items():
        instances.set(name, Rows(group) if isinstance(group, dict) else group)
    return instances


def to_outputs(found: Detections) -> dict[str, Any]:
    """One image's dict, as a detectron2 model returns it.

    An artifact keeps only each pixel's best class, so `sem_seg` is one-hot rather than logits.
    Its `argmax(0)` is the same.
    """
    outputs: dict[str, Any] = dict(members(_tensors(found.image_extras)))
    if "boxes" in found.outputs:
        outputs["instances"] = to_instances(found)
    if "objectness_logits" in found.extras and not found.classes.any():  # as an RPN alone gives
        outputs["proposals"] = proposals = to_instances(found)
        proposals.proposal_boxes = proposals.pred_boxes
    if found.semantic is not None:
        labels = torch.tensor(found.semantic, dtype=torch.int64)
        count = max(len(found.labels.semantic_names), int(labels.max()) + 1)
        one_hot = torch.zeros(count, *found.image_size, dtype=torch.uint8)
        outputs["sem_seg"] = one_hot.scatter_(0, labels[None], 1)
    if found.panoptic is not None:
        segments = [dict(segment) for segment in found.segments or ()]
        listed = segments if "segments" in found.outputs else None
        outputs["panoptic_seg"] = (torch.tensor(found.panoptic), listed)
    return outputs


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(values) for name, values in arrays.items()}
