"""What a model found in one image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from PIL import Image

from d2trace.errors import InputError
from d2trace.formats.base import require_extra
from d2trace.runtime.draw import DRAW_THRESHOLD, draw
from d2trace.runtime.images.reading import ImageSource
from d2trace.runtime.outputs import Outputs
from d2trace.runtime.polygons import polygons_of
from d2trace.runtime.records import to_record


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


class Detections(Outputs):
    """Numpy arrays in the image's own pixels. What the model does not predict is None.

    `boxes` is Nx4 (x0, y0, x1, y1), or Nx5 (cx, cy, w, h, degrees) for rotated boxes. `boxes`,
    `scores` and `classes` are always arrays. `outputs` holds the graph's outputs by name. Of the
    model's own, `image_extras` holds those named in `per_image`, which describe the whole image,
    and `extras` the others, with a row for each detection. `image_size` is (height, width).
    """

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
        return Detections(
            self.image_size, self.with_rows(chosen), self.labels, list(self.image_extras)
        )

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

    def to_record(self, file: str | None = None) -> dict[str, Any]:
        """Plain lists and dicts for JSON, as `d2trace predict` writes them."""
        return to_record(self, file)

    def draw(self, image: ImageSource, threshold: float = DRAW_THRESHOLD) -> Image.Image:
        """A copy of the image, with the detections whose score is at least `threshold`."""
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
