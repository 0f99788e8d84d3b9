"""What a model found in one image."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from d2trace.errors import InputError
from d2trace.formats.base import require_extra
from d2trace.manifest import Labels
from d2trace.runtime.densepose import OUTPUTS as DENSEPOSE_OUTPUTS
from d2trace.runtime.densepose import DensePose
from d2trace.runtime.paste import paste
from d2trace.runtime.polygons import polygons_of
from d2trace.runtime.small_masks import SmallMasks
from d2trace.signature import KNOWN_OUTPUTS

if TYPE_CHECKING:
    from PIL import Image

    from d2trace.runtime.images import ImageSource

PATCHES = "mask_patches"  # of a tiled image: an array of objects, each as `mask_patch` gives it
DRAW_THRESHOLD = 0.5
KEYPOINT_THRESHOLD = 0.05  # Pictures and data sets have the keypoints whose score is higher.
_NO_LABELS = Labels()
_USUAL_DIVISOR = 1000  # that of all the data sets that detectron2 registers


@dataclass(frozen=True, eq=False)
class Detection:
    """One row of `Detections`. `class_name` is None where the names are not known."""

    box: np.ndarray
    score: float
    class_index: int
    class_name: str | None
    keypoints: np.ndarray | None
    extras: dict[str, np.ndarray]
    _source: "Detections" = field(repr=False)
    _row: int = field(repr=False)

    @property
    def mask(self) -> np.ndarray | None:
        """HxW bool."""
        masks = self._source[[self._row]].masks
        return None if masks is None else masks[0]

    @property
    def polygons(self) -> list[np.ndarray]:
        """The outline of each piece of the mask, as Kx2 x and y. A cut joins a hole to it."""
        return polygons_of(*self._source.mask_patch(self._row))


class Detections:
    """Numpy arrays in the image's own pixels. What the model does not predict is None.

    `boxes` is Nx4 (x0, y0, x1, y1), or Nx5 (cx, cy, w, h, degrees) for rotated boxes. `boxes`,
    `scores` and `classes` are always arrays. `outputs` holds the graph's outputs by name. Of the
    model's own, `image_extras` holds those named in `per_image`, which describe the whole image,
    and `extras` the others, with a row for each detection. `image_size` is (height, width).
    """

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
        self.semantic = outputs.get("semantic")
        self.panoptic = outputs.get("panoptic")
        own = [name for name in outputs if name not in (*KNOWN_OUTPUTS, PATCHES)]
        self.extras = {name: outputs[name] for name in own if name not in per_image}
        self.image_extras = {name: np.asarray(outputs[name]) for name in own if name in per_image}

    def __len__(self) -> int:
        return len(self.boxes)

    def __iter__(self) -> Iterator[Detection]:
        return (self[row] for row in range(len(self)))

    @overload
    def __getitem__(self, rows: int) -> Detection: ...

    @overload
    def __getitem__(self, rows: slice | Sequence[int] | np.ndarray) -> "Detections": ...

    def __getitem__(self, rows: Any) -> "Detection | Detections":
        """One detection by its number; or several by a slice, a list of rows or a boolean mask.

        What describes the whole image, such as `panoptic`, stays as it is.
        """
        is_empty_list = isinstance(rows, list) and not rows
        chosen = np.arange(len(self))[np.zeros(0, int) if is_empty_list else rows]
        if chosen.ndim == 0:
            return self._detection(int(chosen))
        if chosen.ndim > 1:
            raise IndexError("detections are indexed by one number, list, slice or mask")
        outputs = {**self.outputs, **{name: self.outputs[name][chosen] for name in self.row_names}}
        if "segments" in outputs:  # their last place but one is the row of their detection
            new_row = np.full(len(self) + 1, -1)
            new_row[chosen] = np.arange(len(chosen))
            outputs["segments"] = outputs["segments"].copy()
            outputs["segments"][:, 3] = new_row[outputs["segments"][:, 3]]
        return Detections(self.image_size, outputs, self.labels, list(self.image_extras))

    def _detection(self, row: int) -> Detection:
        label, names = int(self.classes[row]), self.labels.class_names
        return Detection(
            self.boxes[row],
            float(self.scores[row]),
            label,
            names[label] if 0 <= label < len(names) else None,
            None if self.keypoints is None else self.keypoints[row],
            {name: values[row] for name, values in self.extras.items()},
            self,
            row,
        )

    @property
    def row_names(self) -> list[str]:
        """The `outputs` that have a row for each detection."""
        whole = {name for name, (per, _) in KNOWN_OUTPUTS.items() if per != "detection"}
        return [name for name in self.outputs if name not in (*whole, *self.image_extras)]

    def to_record(self, file: str | None = None) -> dict[str, Any]:
        """Plain lists and dicts for JSON, as `d2trace predict` writes them."""
        from d2trace.runtime.records import to_record

        return to_record(self, file)

    def draw(self, image: "ImageSource", threshold: float = DRAW_THRESHOLD) -> "Image.Image":
        """A copy of the image, with the detections whose score is at least `threshold`."""
        from d2trace.runtime.draw import draw

        channels = np.atleast_3d(image).shape[2] if isinstance(image, np.ndarray) else 3
        return draw(image, self, channels, threshold)

    def to_supervision(self) -> Any:
        """As `supervision.Detections`, for that library's trackers, zones and annotators."""
        require_extra("supervision", "supervision")
        import supervision

        if self.boxes.shape[1] != 4:
            raise InputError(
                "supervision takes upright boxes, and these are rotated\n  Use `boxes`."
            )
        data: dict[str, Any] = dict(self.extras)
        if self.labels.class_names:
            data["class_name"] = np.array([one.class_name for one in self], str)
        return supervision.Detections(self.boxes, self.masks, self.scores, self.classes, data=data)

    def __repr__(self) -> str:
        height, width = self.image_size
        return f"<Detections: {len(self)} in {height}x{width}, with {', '.join(self.outputs)}>"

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
