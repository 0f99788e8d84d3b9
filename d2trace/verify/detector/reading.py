"""Reads an eager result into arrays, named as docs/export.md says.

Capture does the same in tensors. The two share no code, so that a slip in one is not in both.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from d2trace.errors import VerificationError
from d2trace.manifest import Labels
from d2trace.models.structures import Instances
from d2trace.verify.expected import BOX_LIMIT, SCORE_LIMIT, Expected, outline

_TAKEN = {"image", "proposals", "num_detections", "semantic", "panoptic", "segments"}
_TAKEN |= {"small_masks", "mask_steps"}
_TAKEN |= {"boxes", "scores", "classes", "masks", "mask_probs", "keypoints", "features"}


class WithScores(Expected):
    """Has the scores behind each choice of a best pixel or a best label."""

    heatmaps: torch.Tensor | None = None
    logits = np.zeros(0)

    def keypoints_tie(self, row: int, points: np.ndarray) -> np.ndarray:
        if self.heatmaps is None or self.keypoints is None:
            return super().keypoints_tie(row, points)
        wanted, low, high = self.keypoints[row, :, :2], self.boxes[row, :2], self.boxes[row, 2:]
        size = np.maximum(high - low, 1 / self.scale)
        grid = torch.tensor((np.stack([wanted, points], 1) - low) / size * 2 - 1).float()[:, None]
        heat = F.grid_sample(self.heatmaps[row][:, None], grid, "bicubic", "border", False)
        best, other = heat[:, 0, 0].numpy().T
        another_pixel = np.abs(wanted - points).max(1) * self.scale > 0.5 - BOX_LIMIT
        return another_pixel & (np.abs(best - other) <= 1e-4 * np.maximum(1, np.abs(best)))

    def labels_tie(self, where: np.ndarray, labels: np.ndarray) -> np.ndarray:
        best, chosen = self.logits[:, where].max(0), self.logits[(labels, *where.nonzero())]
        return best - chosen <= SCORE_LIMIT * np.maximum(1, np.abs(best))

    def runner_up(self) -> np.ndarray:
        best, others = self.outputs["semantic"], self.logits.copy()
        np.put_along_axis(others, best[None], -np.inf, 0)
        second = others.argmax(0).astype(np.int32)
        ties = self.labels_tie(np.ones(best.shape, bool), second.ravel()).reshape(best.shape)
        return np.where(ties, second, best)


def read_result(result: Any, size: tuple[int, int], labels: Labels) -> Expected:
    rest = {"instances": result} if isinstance(result, Instances) else dict(result)
    found = rest.pop("instances" if "instances" in rest else "proposals", None)
    fields = {} if found is None else dict(found.get_fields())
    heatmaps = fields.pop("pred_keypoint_heatmaps", None)
    outputs, outlined = _detections(fields) if found is not None else ({}, False)

    logits = np.zeros(0)
    if "sem_seg" in rest:
        logits = _array(rest.pop("sem_seg"))
        outputs["semantic"] = logits.argmax(0).astype(np.int32)
    if "panoptic_seg" in rest:
        outputs.update(_panoptic(*rest.pop("panoptic_seg")))
    taken = _TAKEN | {name.split(".")[0] for name in outputs}
    whole: dict[str, np.ndarray] = {}
    for key, value in rest.items():
        spread(f"image_{key}" if key in taken else f"{key}", value, whole)

    expected = WithScores(size, {**outputs, **whole}, labels, per_image=tuple(whole))
    expected.outlined, expected.logits, expected.label_count = outlined, logits, len(logits)
    expected.heatmaps = None if heatmaps is None else heatmaps.cpu()
    return expected


def _detections(fields: dict[str, Any]) -> tuple[dict[str, np.ndarray], bool]:
    outputs: dict[str, np.ndarray] = {}
    for key, value in fields.items():
        if key in ("pred_boxes", "pred_classes", "pred_masks", "pred_keypoints"):
            key = key.removeprefix("pred_")
        elif key == "proposal_boxes" and "pred_boxes" not in fields:
            key = "boxes"
        elif key in _TAKEN - {"scores", "features"}:
            key = f"field_{key}"
        spread(key, value, outputs)
    if "scores" not in outputs and "objectness_logits" in outputs:
        outputs["scores"] = _array(fields["objectness_logits"].sigmoid())
    count = len(next(iter(outputs.values()), ()))
    if not count:  # a model that finds nothing may leave out any field
        return outputs, False
    outputs.setdefault("classes", np.zeros(count, np.int64))
    outputs.setdefault("boxes", np.zeros((count, 4), np.float32))
    if "masks" not in outputs:
        return outputs, False
    masks = outputs["masks"]
    masks = outputs["masks"] = masks if masks.dtype == bool else masks > 0.5
    boxes = outputs["boxes"] = outputs["boxes"].copy()
    blank = np.flatnonzero(~boxes.any(1))
    for row in blank:
        boxes[row] = outline(masks[row])
    return outputs, len(blank) == count


def _panoptic(ids: torch.Tensor, segments: list[dict[str, Any]] | None) -> dict[str, np.ndarray]:
    pixels = _array(ids).astype(np.int32)
    if segments is None:
        return {"panoptic": pixels}
    areas = dict(zip(*np.unique(pixels, return_counts=True)))
    rows = [
        [s["id"], s["isthing"], s["category_id"], s.get("instance_id", -1), areas.get(s["id"], 0)]
        for s in segments
    ]
    return {"panoptic": pixels, "segments": np.array(rows, np.int64).reshape(-1, 5)}


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def spread(name: str, value: Any, into: dict[str, np.ndarray]) -> None:
    if torch.is_tensor(value) or torch.is_tensor(getattr(value, "tensor", None)):
        into[name] = _array(value if torch.is_tensor(value) else value.tensor)
        return
    if isinstance(value, Instances):
        value = value.get_fields()
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        names = [
            *(entry.name for entry in dataclasses.fields(value)),
            *getattr(value, "__dict__", ()),
        ]
        value = {member: getattr(value, member) for member in names}
    if hasattr(value, "items") or isinstance(value, (list, tuple)):
        for member, inner in value.items() if hasattr(value, "items") else enumerate(value):
            spread(f"{name}.{member}", inner, into)
    elif value is not None:
        raise VerificationError(
            f"the model's result {name!r} is a {type(value).__name__}, which cannot be compared\n"
            "  Store it as a tensor, or leave it out."
        )
