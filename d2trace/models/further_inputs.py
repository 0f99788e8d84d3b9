"""What a model takes besides its image: values that an export fixes, and examples of tensors.

A key is one of the model's input dict, or with `model.` names tensors that the model holds.
"""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from d2trace.errors import InputError, first_line
from d2trace.examples import Arrays, is_tensor, read_tensor
from d2trace.models.info import ModelInfo
from d2trace.shell import typed
from d2trace.signature import IMAGE, PROPOSALS, THRESHOLD_NAME

if TYPE_CHECKING:
    from torch import Tensor, nn

HELD = "model."
_OWN_KEYS = (IMAGE, "height", "width", PROPOSALS)
_TYPES = ("float32", "int64", "int32", "uint8", "bool")  # those that every runtime has
_MOST_GUESSES = 81


class MissingInput(InputError, KeyError):
    """A KeyError too, as a model may catch that."""

    __str__ = InputError.__str__


class InputDict(dict[str, Any]):
    def __missing__(self, key: Any) -> NoReturn:
        raise MissingInput(
            f"the model reads {key!r} from its input, and is not given it\n"
            f"  To fix its value at export, add: --input {typed(f'{key}=VALUE')}\n"
            f"  For a tensor, give an example: --input {typed(f'{key}=FILE.npy')}"
        )


def with_inputs(info: ModelInfo, given: Mapping[str, Any] | None) -> ModelInfo:
    if not given:
        return info
    if not isinstance(given, Mapping):
        raise InputError(f'inputs is a dict, such as {{"task": "panoptic"}}, not {given!r}')
    fixed, examples = {}, {}
    for key, value in (given_inputs(info) | dict(given)).items():
        if key in _OWN_KEYS:
            raise InputError(f"the input {key!r} comes with each image\n  Leave it out.")
        if not (isinstance(key, str) and (is_tensor(value) or _is_plain(value))):
            raise InputError(
                f"the input {key!r} must be a tensor, a text, a number, or a list or dict of "
                "texts and numbers\n  Give each tensor a key of its own."
            )
        if is_tensor(value):
            examples[key] = _example(key, value)
        elif key.startswith(HELD):
            raise InputError(f"the input {key!r} stands for a tensor\n  Give it a .npy file.")
        else:
            fixed[key] = value
    return replace(info, source={**info.source, "inputs": fixed}, examples=examples)


def fixed_inputs(info: ModelInfo) -> dict[str, Any]:
    """A copy, since a model may write to its input."""
    return copy.deepcopy(info.source.get("inputs", {}))


def given_inputs(info: ModelInfo) -> dict[str, Any]:
    return fixed_inputs(info) | (info.examples or {})


def as_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, "Tensor"]:
    """Copies, since a model may write to its input."""
    import torch

    return {name: torch.from_numpy(np.array(one, order="C")) for name, one in arrays.items()}


def call_model(model: "nn.Module", batch: Sequence[dict[str, Any]]) -> Any:
    """`model(batch)`, with the tensors under `model.` in the place of its own for this call."""
    import torch

    from d2trace.models.named_devices import while_running

    held: dict[str, Tensor] = {}
    for key in [key for key in batch[0] if key.startswith(HELD)]:
        value, *_ = (one.pop(key) for one in batch)
        own = held_tensors(model, key)
        held |= dict.fromkeys(own, value.to(next(iter(own.values())).device))
    with while_running(model):
        return torch.func.functional_call(model, held, (batch,)) if held else model(batch)


def held_tensors(model: "nn.Module", key: str) -> dict[str, "Tensor"]:
    """By their paths: the one at that path, or else all whose paths end so."""
    import torch

    name = key.removeprefix(HELD)
    everything = {
        f"{path}.{attribute}".lstrip("."): value
        for path, module in model.named_modules()
        for attribute, value in (vars(module) | module._buffers | module._parameters).items()
        if isinstance(value, torch.Tensor)
    }
    paths = [name] if name in everything else [p for p in everything if p.endswith(f".{name}")]
    named = {id(everything[path]) for path in paths}
    return {path: value for path, value in everything.items() if id(value) in named}


def refuse_held_inputs(info: ModelInfo) -> None:
    for key in (key for key in info.examples or () if key.startswith(HELD)):
        raise InputError(
            f"a part keeps its own tensors, so the input {key!r} has no effect on it\n"
            "  Leave it out, or export the whole model."
        )


def map_axes(shape: Sequence[int]) -> tuple[int, int] | None:
    """The two neighbouring axes that would be a map's height and width."""
    pairs = [(n, n + 1) for n in range(len(shape) - 1) if min(shape[n : n + 2]) > 1]
    return max(pairs, key=lambda pair: shape[pair[0]] * shape[pair[1]], default=None)


def shape_guesses(examples: Arrays, *sizes: Sequence[Any]) -> Iterator[dict[str, list[Any]]]:
    """The examples' own shapes first, and then with each of `sizes` for a map's sides."""

    def of_one(name: str, shape: Sequence[int]) -> Iterator[list[Any]]:
        yield list(shape)
        if not name.startswith(HELD) and (axes := map_axes(shape)):
            yield from ([*shape[: axes[0]], *size, *shape[axes[1] + 1 :]] for size in sizes)

    choices = product(*(of_one(name, one.shape) for name, one in examples.items()))
    return (dict(zip(examples, shapes)) for shapes in islice(choices, _MOST_GUESSES))


def does_not_run(examples: Arrays, error: Exception) -> InputError:
    given = ", ".join(f"{name} ({one.dtype}, {one.shape})" for name, one in examples.items())
    return InputError(
        f"the model fails with the example of {given}\n"
        f"  {type(error).__name__}: {first_line(error)}\n"
        "  Give what the model itself is given. A map must have the size of the image, of the "
        "resized image, or any size; for another rule, export with --static."
    )


def _example(key: str, value: Any) -> np.ndarray:
    example = read_tensor(key, value)
    if key == THRESHOLD_NAME:
        raise InputError(f"the graph has a {key} of its own\n  Rename that input in your model.")
    if example.dtype.name not in _TYPES:
        nearest = "float32" if example.dtype.kind == "f" else "int32"
        raise InputError(
            f"the input {key!r} is {example.dtype}, and a graph takes {', '.join(_TYPES)}\n"
            f'  Convert it, as with .astype("{nearest}").'
        )
    if not example.size:
        raise InputError(f"the example of {key!r} is empty\n  Give one with typical values.")
    return example


def _is_plain(value: Any) -> bool:
    """Whether a manifest holds it as it is."""
    try:
        return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
    except (TypeError, ValueError):
        return False
