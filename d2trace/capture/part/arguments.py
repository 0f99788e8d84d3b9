"""A part's arguments as named tensors, and back.

A list with one `Boxes` or `Instances` for each image becomes the rows of all images, and an
`image_index` that says whose each row is.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from d2trace.errors import InputError
from d2trace.models.named_devices import while_running
from d2trace.models.structures import Boxes, ImageList, Instances

IMAGE_SIZES, IMAGE_INDEX = "image_sizes", "image_index"


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments of one call by name. The first `positional` were given by position."""

    arguments: dict[str, Any]
    positional: int
    images: int
    title: str

    @classmethod
    def of(cls, part: nn.Module, args: Any, kwargs: Any, images: int, title: str) -> "Call":
        parameters = inspect.signature(part.forward).parameters.values()
        names = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
        names += [f"input_{place}" for place in range(len(names), len(args))]
        return cls({**dict(zip(names, args)), **kwargs}, len(args), images, title)

    def mapped(self, change: Callable[[str, Any], Any]) -> "Call":
        """With `change(name, value)` in place of all that is no plain dict, list or tuple."""
        arguments = {name: _mapped(name, value, change) for name, value in self.arguments.items()}
        return Call(arguments, self.positional, self.images, self.title)

    def leaves(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        self.mapped(found.setdefault)
        return found

    def run(self, part: Callable[..., Any]) -> Any:
        given = list(self.arguments.items())
        by_position, by_name = given[: self.positional], given[self.positional :]
        with while_running(part):
            return part(*(value for _, value in by_position), **dict(by_name))


def _mapped(name: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
    def inner(key: Any, item: Any) -> Any:
        return _mapped(re.sub(r"\W", "_", f"{name}_{key}"), item, change)

    if isinstance(value, Mapping):
        return {key: inner(key, item) for key, item in value.items()}
    if type(value) in (list, tuple) and not is_per_image(value):
        return type(value)(inner(place, item) for place, item in enumerate(value))
    return change(name, value)


def is_per_image(value: Any) -> bool:
    listed = isinstance(value, (list, tuple)) and len(value) > 0
    return listed and all(isinstance(item, (Boxes, Instances)) for item in value)


def is_constant(value: Any) -> bool:
    return value is None or isinstance(value, (bool, int, float, str))


def tensors_of(call: Call) -> dict[str, Tensor]:
    """Plain tensors first, as they are the likeliest to be read."""
    plain: dict[str, Tensor] = {}
    structured: dict[str, Tensor] = {}
    sizes = {}
    for name, value in call.leaves().items():
        if isinstance(value, ImageList):
            sizes[IMAGE_SIZES] = torch.tensor([[*map(int, size)] for size in value.image_sizes])
            structured[name] = value.tensor
        elif is_per_image(value):
            rows = [_fields(name, item) for item in value]
            structured |= {key: torch.cat([one[key] for one in rows]) for key in rows[0]}
            counts = torch.tensor([len(item) for item in value])
            structured[f"{name}_{IMAGE_INDEX}"] = torch.repeat_interleave(counts)
            if isinstance(value[0], Instances):
                shapes = [[*map(int, item.image_size)] for item in value]
                sizes.setdefault(IMAGE_SIZES, torch.tensor(shapes))
        elif not is_constant(value):
            plain[name] = _tensor(name, value)
    return {**plain, **structured, **sizes}


def rebuilt(call: Call, tensors: Mapping[str, Tensor], image_size: Any) -> Call:
    """`call` with `tensors` in place of its own, as if all rows were one image's."""

    def like(example: Any, tensor: Tensor) -> Any:
        return type(example)(tensor) if isinstance(example, Boxes) else tensor

    def rebuild(name: str, value: Any) -> Any:
        if isinstance(value, ImageList):
            return ImageList(tensors[name], [image_size])
        if not is_per_image(value):
            return value if is_constant(value) else like(value, tensors[name])
        if isinstance(value[0], Boxes):
            return [like(value[0], tensors[name])]
        fields = value[0].get_fields().items()
        return [Instances(image_size, **{k: like(v, tensors[f"{name}_{k}"]) for k, v in fields})]

    return call.mapped(rebuild)


def _fields(name: str, item: Any) -> dict[str, Tensor]:
    if isinstance(item, Boxes):
        return {name: item.tensor}
    return {f"{name}_{key}": _tensor(key, value) for key, value in item.get_fields().items()}


def _tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, (Tensor, Boxes)):
        raise InputError(
            f"the part's argument `{name}` is a {type(value).__name__}, which a graph cannot take\n"
            "  Export a module that takes tensors, dicts and lists of them, an ImageList, or a "
            "list of Boxes or Instances."
        )
    return value.tensor if isinstance(value, Boxes) else value
