"""What stands for detectron2's structures in a program that has not imported them."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from d2trace.manifest import Labels


class Array(np.ndarray):
    """Stands for a tensor where torch is not installed."""

    def numpy(self) -> np.ndarray:
        return np.asarray(self)

    def to(self, device: Any = "cpu") -> "Array":
        if str(device) != "cpu":
            raise ValueError(f"without torch, results cannot go to {device}")
        return self

    cpu = detach = to


class Boxes:
    """`tensor` is N x 4, or N x 5 for rotated boxes."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tensor)

    def __getitem__(self, rows: Any) -> "Boxes":
        return Boxes(self.tensor[rows].reshape(-1, self.tensor.shape[1]))

    def __repr__(self) -> str:
        return f"Boxes({self.tensor!r})"

    def to(self, device: Any) -> "Boxes":
        return Boxes(self.tensor.to(device))

    def area(self) -> Any:
        sides = self.tensor[:, 2:4] - (0 if self._is_rotated() else self.tensor[:, :2])
        return sides[:, 0] * sides[:, 1]

    def get_centers(self) -> Any:
        return (
            self.tensor[:, :2]
            if self._is_rotated()
            else (self.tensor[:, :2] + self.tensor[:, 2:]) / 2
        )

    def _is_rotated(self) -> bool:
        return self.tensor.shape[1] == 5


class Instances:
    """Each field is an attribute, with a row for each detection."""

    def __init__(self, image_size: tuple[int, int], **fields: Any) -> None:
        self.image_size = image_size
        vars(self).update(fields)

    def get_fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "image_size"}

    def has(self, name: str) -> bool:
        return name in self.get_fields()

    def get(self, name: str) -> Any:
        return self.get_fields()[name]

    def set(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def remove(self, name: str) -> None:
        delattr(self, name)

    def to(self, device: Any) -> "Instances":
        return self._with(lambda rows: rows.to(device) if hasattr(rows, "to") else rows)

    def __len__(self) -> int:
        return len(next(iter(self.get_fields().values())))

    def __getitem__(self, rows: Any) -> "Instances":
        if getattr(rows, "ndim", 1) == 0 or isinstance(rows, int):  # one row is still a list
            row = range(len(self))[rows]
            rows = slice(row, row + 1)
        return self._with(lambda values: values[rows])

    def __repr__(self) -> str:
        return f"<Instances: {len(self)}, with {', '.join(self.get_fields())}>"

    def _with(self, change: Any) -> "Instances":
        return Instances(self.image_size, **{k: change(v) for k, v in self.get_fields().items()})


class Metadata(SimpleNamespace):
    """An artifact's names, as detectron2's `Visualizer` reads them."""

    @classmethod
    def of(cls, labels: Labels) -> "Metadata":
        points = labels.keypoint_names
        known = {
            "thing_classes": labels.class_names,
            "thing_dataset_id_to_contiguous_id": {n: row for row, n in enumerate(labels.class_ids)},
            "stuff_classes": labels.semantic_names,
            "keypoint_names": points,
            "keypoint_connection_rules": [
                (points[a], points[b], (0, 200, 200)) for a, b in labels.skeleton
            ],
            "label_divisor": labels.label_divisor,
        }
        return cls(**{name: value for name, value in known.items() if value})

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)
