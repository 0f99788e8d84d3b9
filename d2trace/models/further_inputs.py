"""Keys of the model's input dict beyond detectron2's own, whose values are fixed at export."""

import copy
import json
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from d2trace.errors import InputError
from d2trace.models.info import ModelInfo

_OWN_KEYS = ("image", "height", "width", "proposals")
_ARRAY_FILES = (".npy", ".npz", ".pt", ".pth", ".safetensors")


class MissingInput(InputError, KeyError):
    """A KeyError too, as a model may catch that."""

    __str__ = InputError.__str__


class InputDict(dict[str, Any]):
    def __missing__(self, key: Any) -> NoReturn:
        raise MissingInput(
            f"the model reads {key!r} from its input, and is not given it\n"
            f"  To fix its value at export, add: --input {shlex.quote(f'{key}=VALUE')}"
        )


def with_inputs(info: ModelInfo, given: Mapping[str, Any] | None) -> ModelInfo:
    if not given:
        return info
    if not isinstance(given, Mapping):
        raise InputError(f'inputs is a dict, such as {{"task": "panoptic"}}, not {given!r}')
    for key, value in given.items():
        if key in _OWN_KEYS:
            raise InputError(f"the input {key!r} comes with each image\n  Leave it out.")
        if not (isinstance(key, str) and _is_plain(value)):
            raise InputError(
                f"the input {key!r} must be a text, a number, or a list or dict of those\n"
                "  Give a tensor to the model as a buffer: the graph cannot take it with an image."
            )
    return replace(info, source={**info.source, "inputs": {**fixed_inputs(info), **given}})


def fixed_inputs(info: ModelInfo) -> dict[str, Any]:
    """A copy, since a model may write to its input."""
    return copy.deepcopy(info.source.get("inputs", {}))


def _is_plain(value: Any) -> bool:
    """Whether a manifest holds it as it is. The name of an array's file stands for a tensor."""
    if isinstance(value, str):
        return not value.lower().endswith(_ARRAY_FILES)
    try:
        return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
    except (TypeError, ValueError):
        return False
