"""Runs the artifact of a part: named arrays in, named arrays out."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.manifest import TensorSpec
from d2trace.runtime.artifact import Artifact


class PartPredictor(Artifact):
    """Call it like the module, with arrays or tensors, or give the graph's inputs by name.

    A dict or list stands for its members: `features={"p2": x}` is the input `features_p2`.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        arguments, specs = (self.manifest.part or {})["arguments"], self.signature.inputs
        names = [spec.name for spec in specs]
        given = dict(
            pair
            for name, value in (*zip(arguments, args), *kwargs.items())
            for pair in _members(name, value, names)
        )
        missing = [f"lacks {name}" for name in names if name not in given]
        unknown = [f"has {name}" for name in kwargs if name not in (*arguments, *names)]
        surplus = [f"has {len(args)} arguments"] * (len(args) > len(arguments))
        if faults := [*surplus, *unknown, *missing]:
            raise InputError(
                f"this part takes ({', '.join(arguments)}), and the call {faults[0]}\n"
                f"  Its inputs are: {', '.join(map(_described, specs))}"
            )
        sizes: dict[str, int] = {}
        return self._session({one.name: self._array(one, given[one.name], sizes) for one in specs})

    def _array(self, spec: TensorSpec, value: Any, sizes: dict[str, int]) -> np.ndarray:
        value = getattr(value, "tensor", value)
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        fits = array.ndim == len(spec.shape) and all(
            size == (sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
            for size, axis in zip(array.shape, spec.shape)
        )
        if not fits or not (np.can_cast(array.dtype, spec.dtype, "same_kind") or not array.size):
            known = "".join(f", {axis} {sizes[axis]}" for axis in spec.shape if axis in sizes)
            raise InputError(
                f"{spec.name} is {array.dtype} {list(array.shape)}\n"
                f"  The part takes {_described(spec)}{known}."
            )
        for axis, multiple in (self.manifest.part or {})["multiples"].items():
            if sizes.get(axis, 0) % multiple:
                raise InputError(
                    f"the {axis} of {spec.name} is {sizes[axis]}\n"
                    f"  Pad it to a multiple of {multiple}, as detectron2 does."
                )
        return np.asarray(array, spec.dtype, order="C")


def _members(name: str, value: Any, inputs: list[str]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _members(key if key in inputs else f"{name}_{key}", item, inputs)
    elif isinstance(value, (list, tuple)) and name not in inputs:
        yield from _members(name, dict(enumerate(value)), inputs)
    else:
        yield name, value


def _described(spec: TensorSpec) -> str:
    return f"{spec.name} as {spec.dtype} [{', '.join(map(str, spec.shape))}]"
