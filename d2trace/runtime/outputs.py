"""A graph's outputs for one image, and the masks and segments that follow from them."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.manifest import Labels
from d2trace.runtime.densepose import OUTPUTS as DENSEPOSE_OUTPUTS
from d2trace.runtime.densepose import DensePose
from d2trace.runtime.paste import paste
from d2trace.runtime.small_masks import SmallMasks
from d2trace.signature import CLASS_SCORES, KNOWN_OUTPUTS

PATCHES = "mask_patches"  # of a tiled image: an array of objects, each as `mask_patch` gives it
KEYPOINT_THRESHOLD = 0.05  # Pictures and data sets have the keypoints whose score is higher.
_NO_LABELS = Labels()
_USUAL_DIVISOR = 1000  # that of all the data sets that detectron2 registers


class Outputs:
    """The arrays of `Detections`, which describes them."""

    def __init__(
        self,
        image_size: tuple[int, int],
        outputs: dict[str, np.ndarray],
        labels: Labels = _NO_LABELS,
        per_image: Collection[str] = (),
    ) -> None:
        self.image_size = (int(image_size[0]), int(image_size[1]))
        self.outputs = outputs
        self.labels = labels
        self.boxes = outputs.get("boxes", np.zeros((0, 4), np.float32))
        self.scores = outputs.get("scores", np.ones(len(self.boxes), np.float32))
        self.classes = outputs.get("classes", np.zeros(len(self.boxes), np.int64))
        self.mask_probs = outputs.get("mask_probs")
        self.keypoints = outputs.get("keypoints")
        self.features = outputs.get("features")
        self.class_scores = outputs.get(CLASS_SCORES)
        self.semantic = outputs.get("semantic")
        self.panoptic = outputs.get("panoptic")
        own = [name for name in outputs if name not in (*KNOWN_OUTPUTS, PATCHES)]
        self.extras = {name: outputs[name] for name in own if name not in per_image}
        self.image_extras = {name: np.asarray(outputs[name]) for name in own if name in per_image}

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def row_names(self) -> list[str]:
        """The `outputs` that have a row for each detection."""
        whole = {name for name, (per, _) in KNOWN_OUTPUTS.items() if per != "detection"}
        return [name for name in self.outputs if name not in (*whole, *self.image_extras)]

    def with_rows(self, chosen: np.ndarray) -> dict[str, np.ndarray]:
        outputs = {**self.outputs, **{name: self.outputs[name][chosen] for name in self.row_names}}
        if "segments" in outputs:  # their last place but one is the row of their detection
            new_row = np.full(len(self) + 1, -1)
            new_row[chosen] = np.arange(len(chosen))
            outputs["segments"] = outputs["segments"].copy()
            outputs["segments"][:, 3] = new_row[outputs["segments"][:, 3]]
        return outputs

    @property
    def has_masks(self) -> bool:
        """Whether the model predicts masks. Unlike `masks is not None`, this pastes nothing."""
        return not self.outputs.keys().isdisjoint(("masks", "mask_probs", "small_masks", PATCHES))

    @cached_property
    def masks(self) -> np.ndarray | None:
        """NxHxW bool, pasted when first asked for."""
        if "masks" in self.outputs or not self.has_masks:
            return self.outputs.get("masks")
        masks = np.zeros((len(self), *self.image_size), bool)
        for index, mask in enumerate(masks):
            top, left, patch = self.mask_patch(index)
            mask[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
        return masks

    def mask_patch(self, index: int, shift: float = 0.0) -> tuple[int, int, np.ndarray]:
        """(top, left, bool array): one mask, without the empty image around it.

        `shift` is added to its values before the threshold, unless the graph has applied that.
        """
        if PATCHES in self.outputs:
            return self.outputs[PATCHES][index]
        if "small_masks" in self.outputs:
            return self._small_masks.patch(index, shift)
        if "masks" in self.outputs:
            mask = self.outputs["masks"][index]
            rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
            if not len(rows):
                return 0, 0, mask[:0, :0]
            top, left = int(rows[0]), int(columns[0])
            return top, left, mask[top : rows[-1] + 1, left : columns[-1] + 1]
        if self.mask_probs is None:
            raise InputError("this model predicts no masks\n  Check `has_masks` first.")
        if self.boxes.shape[1] != 4:
            raise InputError("masks cannot be pasted in rotated boxes\n  Use `mask_probs`.")
        return paste(self.mask_probs[index] + shift, self.boxes[index], self.image_size)

    @cached_property
    def _small_masks(self) -> SmallMasks:
        return SmallMasks(self.outputs["small_masks"], self.outputs["mask_steps"])

    @cached_property
    def densepose(self) -> DensePose | None:
        """Body parts and UV maps, for DensePose's chart models."""
        if not self.outputs.keys() >= set(DENSEPOSE_OUTPUTS):
            return None
        return DensePose(self.outputs, self.image_size)

    @cached_property
    def segments(self) -> list[dict[str, Any]] | None:
        """One dict for each id in `panoptic`, as in detectron2's `segments_info`."""
        if "segments" not in self.outputs:
            return None if self.panoptic is None else self._segments_in(self.panoptic)
        segments = []
        for number, is_thing, category, index, area in self.outputs["segments"].tolist():
            if number == 0:
                continue
            segment = {"id": number, "isthing": bool(is_thing), "category_id": category}
            if index >= 0:
                segment.update(instance_id=index, score=float(self.scores[index]))
            segments.append({**segment, "area": area})
        return segments

    @property
    def label_divisor(self) -> int:
        return self.labels.label_divisor or _USUAL_DIVISOR

    def _segments_in(self, panoptic: np.ndarray) -> list[dict[str, Any]]:
        """For a model that lists none, and whose ids tell the class. There, -1 is no segment."""
        divisor = self.label_divisor
        ids, areas = np.unique(panoptic[panoptic >= 0], return_counts=True)
        return [
            {"id": n, "isthing": n % divisor > 0, "category_id": n // divisor, "area": area}
            for n, area in zip(ids.tolist(), areas.tolist())
        ]
