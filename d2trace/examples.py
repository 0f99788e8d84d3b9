"""The tensors that a model takes besides its image: reading one, and making others like it."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.manifest import Example

Arrays = dict[str, np.ndarray]
_ARRAY_FILES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
_MOST_KEPT = 256  # enough for a camera's matrix or a prompt, and too few to show a picture
_PERIOD = 4099  # of made-up values: a prime, so that rows differ, and short enough to compress


def is_tensor(value: Any) -> bool:
    """An array of NumPy or torch, or the name of a file that holds one."""
    if isinstance(value, str):
        return value.lower().endswith(_ARRAY_FILES)
    return isinstance(value, os.PathLike) or hasattr(value, "dtype") and not np.isscalar(value)


def read_tensor(name: str, value: Any) -> np.ndarray:
    """A private copy of what `is_tensor` accepts."""
    try:
        if isinstance(value, str | os.PathLike):
            with open(os.path.expanduser(value), "rb") as file:
                value = np.lib.format.read_array(file, allow_pickle=False)
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot read the input {name!r}: {error}\n"
            "  Give an array of numbers, or a .npy file that numpy.save has written."
        ) from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"the input {name!r} holds {array.dtype}\n  Give an array of numbers.")
    if not np.isfinite(array).all():
        raise InputError(
            f"the input {name!r} holds NaN or infinity, on which runtimes disagree\n"
            "  Replace them, as with numpy.nan_to_num."
        )
    return np.array(array, array.dtype.name, order="C")


def summary(example: np.ndarray) -> Example:
    """What a manifest keeps of it."""
    return Example(list(example.shape), example.ravel()[_kept_places(example.size)].tolist())


def made_up(kept: Example, dtype: str, shape: Sequence[int] | None = None) -> np.ndarray:
    """Drawn from the values that were kept. At the example's shape it has the same summary, and a
    small example comes back whole."""
    shape = kept.shape if shape is None else shape
    values = np.array(kept.values, dtype)
    # RandomState's numbers are the same in every release, and random weights depend on these.
    flat = np.resize(np.random.RandomState(0).choice(values, _PERIOD), math.prod(shape))
    if list(shape) == kept.shape:
        flat[_kept_places(flat.size)] = values
    return flat.reshape(shape)


def stretched(example: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """By the nearest entry. The first and the last stay, as one may stand for the background."""
    for axis, (old, new) in enumerate(zip(example.shape, shape, strict=True)):
        example = example if old == new else example.take(_spread(old, new), axis)
    return example


def with_lengths(example: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Stretched, and disturbed where possible: equal rows would give equal scores."""
    values = stretched(example, shape)
    return next(other_values(values)) if values.dtype.kind == "f" else values


def other_values(example: np.ndarray) -> Iterator[np.ndarray]:
    """Of its shape and type, and ever less like it."""
    noise = np.random.default_rng(0).random(example.shape)
    if example.dtype.kind == "f":
        others = [example * (0.5 + noise / 2), np.flip(example), example + noise, noise - example]
        others += [example * 4 + noise]
    elif example.dtype.kind == "b":
        others = [np.flip(example), noise > 0.5, ~example]
    else:
        others = [np.flip(example), np.roll(example, 1), example // 2, example == 0]
        others += [example * 2 + 1]
    return (np.array(one, example.dtype, order="C") for one in others)


def _kept_places(size: int) -> np.ndarray:
    """Of a large array, off any stride that its rows may have."""
    if size <= _MOST_KEPT:
        return np.arange(size)
    return np.unique(np.random.RandomState(0).randint(0, size, _MOST_KEPT, np.int64))


def _spread(old: int, new: int) -> np.ndarray:
    return np.linspace(0, old - 1, new).round().astype(np.int64)
