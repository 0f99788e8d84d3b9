"""Takes a Python value apart into its tensors and numbers, and puts one like it together."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from d2trace.capture.own_code.branches.heap import attributes_of, has_own_attributes, refill
from d2trace.capture.own_code.symbols import as_double
from d2trace.tracing.torch_private.shape_env import expression

NUMBERS = {
    torch.bool: (bool, torch.SymBool),
    torch.int64: (int, torch.SymInt),
    torch.float64: (float, torch.SymFloat),
}
_DEEPEST = 8


class Unfit(Exception):
    """No tensors could stand for these values. The text says what they are."""


@dataclass(frozen=True)
class Outline:
    """A container or an object. Each part is an outline, a `Fixed`, or None for a leaf."""

    kind: type
    keys: tuple[Any, ...]
    parts: tuple[Any, ...]


class Fixed:
    """What no tensor can hold, and so must always be the same."""

    def __init__(self, value: Any, sizes: Any = None) -> None:
        self.value, self.sizes = value, sizes

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fixed):
            return False
        if self.sizes is not None:
            return self.sizes == other.sizes
        is_plain = type(self.value) in (str, torch.dtype, torch.device)
        return self.value is other.value or (is_plain and self.value == other.value)


def taken_apart(value: Any) -> tuple[Any, list[Any]]:
    leaves: list[Any] = []

    def outline(part: Any, key: Any, depth: int) -> Any:
        if isinstance(part, Tensor) or dtype_of_number(part):
            return leaves.append(part)
        if key == "_image_size":  # the tracer must go on knowing what it is
            return Fixed(part, list(map(expression, part)))
        if (members := _members(part)) is None or depth > _DEEPEST:
            return Fixed(part)
        parts = (outline(member, name, depth + 1) for name, member in members.items())
        return Outline(type(part), tuple(members), tuple(parts))

    return outline(value, None, 0), leaves


def _members(value: Any) -> dict[Any, Any] | None:
    kind = type(value)
    if kind in (list, tuple, torch.Size) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return dict(enumerate(value))
    if kind is dict:
        return value if all(type(key) in (str, int) for key in value) else None
    is_more = issubclass(kind, (nn.Module, Enum, partial, list, tuple, dict, set))
    return attributes_of(value) if has_own_attributes(value) and not is_more else None


def put_together(outline: Any, leaves: Iterator[Any]) -> Any:
    if not isinstance(outline, Outline):
        return next(leaves) if outline is None else outline.value
    kind: Any = outline.kind
    parts = [put_together(part, leaves) for part in outline.parts]
    if issubclass(kind, (list, tuple)):
        return getattr(kind, "_make", tuple if kind is torch.Size else kind)(parts)
    made = kind() if kind in (dict, SimpleNamespace) else object.__new__(kind)
    refill(made, dict(zip(outline.keys, parts)))
    return made


def inner_outlines(outline: Any) -> Iterator[Any]:
    yield outline
    for part in getattr(outline, "parts", ()):
        yield from inner_outlines(part)


def dtype_of_number(value: Any) -> Any:
    return next((dtype for dtype, kinds in NUMBERS.items() if isinstance(value, kinds)), None)


def holding(number: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(number, (float, torch.SymFloat)):
        return as_double(number).to(dtype)
    return torch.full((), number, dtype=dtype_of_number(number)).to(dtype)


def kind_of(value: Any) -> str:
    """For a message."""
    if isinstance(value, Tensor):
        return f"a {value.ndim}-D {str(value.dtype).removeprefix('torch.')} tensor"
    if dtype_of_number(value):
        return "a number"
    return "None" if value is None else f"a {type(value).__name__}"
