"""Refuses the input shapes that a stored graph was not traced for, as torch's own module does."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

_SYMBOL = re.compile(r"Symbol\('(\w+)'[^()]*\)")


class InputCheck:
    """A hook. A size is a number or the stored text of a symbol; any other is a LookupError."""

    def __init__(self, shapes: dict[str, Sequence[int | str]], ranges: dict[str, Any]) -> None:
        self.shapes = shapes
        self.limits: dict[int | str, tuple[int, float]] = {}
        for size in {size for shape in shapes.values() for size in shape}:
            if isinstance(size, int):
                self.limits[size] = size, size
            elif symbol := _SYMBOL.fullmatch(size):
                low, high = (ranges[symbol[1]][key] for key in ("min_val", "max_val"))
                # The tracer assumes 2 or more of any free size, and torch does not hold it to that.
                self.limits[size] = low if (low or 0) > 2 else 0, high or math.inf
            else:
                raise LookupError("a size that depends on another")

    def __call__(self, _module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> None:
        met: dict[int | str, int] = {}
        for (name, shape), given in zip(self.shapes.items(), inputs, strict=True):
            if given.ndim != len(shape):
                raise RuntimeError(f"{name} has {given.ndim} axes; the graph takes {len(shape)}")
            for axis, (size, length) in enumerate(zip(shape, given.shape)):
                low, high = (met[size],) * 2 if size in met else self.limits[size]
                if not low <= length <= high:
                    wanted = low if low == high else f"{low} to {high}"
                    raise RuntimeError(
                        f"axis {axis} of {name} has length {length}; the graph takes {wanted}"
                    )
                met[size] = length
