"""`Boxes`, `Instances` and `ImageList` without branches on sizes or values."""

import functools
from typing import Any

import torch
from detectron2.structures import ImageList, Instances
from torch import Tensor
from torch.nn import functional as F

from d2trace.capture.graph.shapes import require, round_up, size_tensor
from d2trace.capture.own_code.branches.views import note_views
from d2trace.capture.rewrites.registry import original, rewrite
from d2trace.capture.rewrites.selection import first, indices_of
from d2trace.tracing.probes import assert_fx_safe

_BOXES = "detectron2.structures.boxes:Boxes."
_INSTANCES = "detectron2.structures.instances:Instances."


@rewrite(_BOXES + "__init__", "detectron2.structures.rotated_boxes:RotatedBoxes.__init__")
def init_boxes(self: Any, tensor: Any) -> None:
    tensor = tensor if isinstance(tensor, Tensor) else torch.tensor(tensor)
    self.tensor = tensor.float() if tensor.ndim == 2 else tensor.float().reshape(0, 4)


def corner_factors(x: Any, y: Any) -> Tensor:
    x, y = (
        v.float() if isinstance(v, Tensor) else torch.full((), v, dtype=torch.float32)
        for v in (x, y)
    )
    return torch.stack([x, y, x, y])


@rewrite(_BOXES + "clip")
def clip_boxes(self: Any, box_size: tuple[Any, Any]) -> None:
    height, width = box_size
    self.tensor = torch.minimum(self.tensor.clamp(min=0), corner_factors(width, height))


@rewrite(_BOXES + "scale")
def scale_boxes(self: Any, scale_x: Any, scale_y: Any) -> None:
    self.tensor.mul_(corner_factors(scale_x, scale_y))


@rewrite(_INSTANCES + "set")
def set_field(self: Instances, name: str, value: Any) -> None:
    if self.get_fields():
        length = value.shape[0] if isinstance(value, Tensor) else value.__len__()
        assert_fx_safe(length == self.__len__(), f"field {name} has another length than the rest")
    self.get_fields()[name] = value


@rewrite(_INSTANCES + "__len__")
def count_instances(self: Instances) -> Any:
    for value in self.get_fields().values():
        return value.shape[0] if isinstance(value, Tensor) else value.__len__()
    return original(Instances, "__len__")(self)


@rewrite(_INSTANCES + "__getitem__")
def select_instances(self: Instances, item: Any) -> Instances:
    is_view = isinstance(item, (int, torch.SymInt, slice))
    # One index for all fields, or each would get a length of its own.
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        item = indices_of(item)
    elif isinstance(item, torch.SymInt):
        item = size_tensor(item, torch.int64)[None]
    elif isinstance(item, slice):
        rows = torch.arange(self.__len__())
        is_prefix = type(item.stop) is int and item.start is None and item.step is None
        item = first(rows, item.stop) if is_prefix and item.stop >= 0 else rows[item]
    chosen = original(Instances, "__getitem__")(self, item)
    if is_view and isinstance(item, Tensor):
        note_views(chosen.get_fields(), self.get_fields())
    return chosen


@rewrite("detectron2.structures.image_list:ImageList.from_tensors")
def pad_images(
    tensors: list[Tensor],
    size_divisibility: int = 0,
    pad_value: float = 0.0,
    padding_constraints: dict[str, int] | None = None,
) -> ImageList:
    constraints = padding_constraints or {}
    multiple = constraints.get("size_divisibility", size_divisibility)
    sizes = [(image.shape[-2], image.shape[-1]) for image in tensors]
    square = constraints.get("square_size", 0)
    height, width = (
        round_up(square or functools.reduce(torch.sym_max, side), multiple) for side in zip(*sizes)
    )
    padded = []
    for image, (image_height, image_width) in zip(tensors, sizes):
        require(height - image_height >= 0)
        require(width - image_width >= 0)
        margins = [0, width - image_width, 0, height - image_height]
        padded.append(F.pad(image, margins, value=pad_value))
    return ImageList(padded[0][None] if len(padded) == 1 else torch.stack(padded), sizes)


@rewrite("detectron2.layers.wrappers:shapes_to_tensor")
def shapes_to_tensor(x: list[Any], device: Any = None) -> Tensor:
    return torch.stack([size_tensor(size, torch.int64) for size in x])
