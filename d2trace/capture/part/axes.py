"""Which axes of a part's inputs are free: those that differ between its calls."""

from collections.abc import Sequence
from typing import Any

import torch

from d2trace.capture.part.arguments import Call, is_constant, tensors_of
from d2trace.errors import InputError
from d2trace.manifest import TensorSpec

BATCH, ROWS = "batch", "rows"
MOST_CHANNELS = 4


def input_specs(calls: Sequence[Call]) -> list[TensorSpec]:
    """Axes that always have the same length share a name."""
    for name, value in constants_of(calls[0]).items():
        if any(constants_of(call).get(name) != value for call in calls):
            raise InputError(
                f"the part's argument `{name}` is a Python value that changes from call to call\n"
                "  Export the module that holds this one, or pass the value as a tensor."
            )
    tensors = [tensors_of(call) for call in calls]
    layouts = {tuple((name, one.ndim) for name, one in given.items()) for given in tensors}
    if len(layouts) > 1:
        raise InputError(
            "the part is called with arguments of several layouts\n"
            "  Export the module that holds it."
        )
    names = {(0, tuple(call.images for call in calls)): BATCH}
    specs = []
    for name, example in tensors[0].items():
        shape: list[int | str] = []
        for axis, size in enumerate(example.shape):
            lengths = tuple(given[name].shape[axis] for given in tensors)
            if len(set(lengths)) == 1:
                shape.append(size)
                continue
            word = {0: ROWS, **({2: "height", 3: "width"} if example.ndim == 4 else {})}
            word = {0: "height", 1: "width"} if is_picture(example) else word
            label = word.get(axis, f"axis{axis}")
            taken = label in names.values()
            shape.append(names.setdefault((axis, lengths), f"{name}_{label}" if taken else label))
        specs.append(TensorSpec(name, str(example.dtype).removeprefix("torch."), shape))
    return specs


def is_picture(value: Any) -> bool:
    """Height x width x channels, as a whole detector takes it."""
    is_bytes = isinstance(value, torch.Tensor) and value.dtype == torch.uint8
    return is_bytes and value.ndim == 3 and value.shape[2] <= MOST_CHANNELS


def has_rows(spec: TensorSpec) -> bool:
    return bool(spec.shape) and str(spec.shape[0]).endswith(ROWS)


def constants_of(call: Call) -> dict[str, object]:
    return {name: value for name, value in call.leaves().items() if is_constant(value)}
