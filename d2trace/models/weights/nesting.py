"""Finds a model's tensors in a checkpoint, under any prefix and at any depth."""

import re
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from d2trace.errors import InputError
from d2trace.shell import typed

State = Mapping[str, Tensor]
CHOICE = "::"  # between a file's name and the place in it
USUAL = "plain"  # as a place: the weights that detectron2 itself would load
_DEEPEST = 8
# What torch.compile, activation checkpointing and FSDP put around any module.
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)")


def plain(path: str) -> str:
    return _WRAPPER.sub("", path).removesuffix(".")


def flattened(content: Any) -> "OrderedDict[str, Tensor]":
    """Every tensor by its dotted path, with the versions by which layers know old layouts."""
    found: Any = OrderedDict()
    found._metadata = {}
    _gather(content, "", found, ())
    return found


def _gather(value: Any, path: str, found: Any, outer: tuple[int, ...]) -> None:
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("=")))
    if isinstance(value, Tensor):
        found[plain(path[:-1])] = value
    elif isinstance(value, Mapping | list | tuple) and id(value) not in outer[:_DEEPEST]:
        for layer, version in getattr(value, "_metadata", {}).items():
            found._metadata[plain(f"{path}{layer}")] = version
        for key, inner in _members(value) if len(outer) < _DEEPEST else ():
            _gather(inner, f"{path}{key}.", found, (*outer, id(value)))


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    return iter(value.items()) if isinstance(value, Mapping) else enumerate(value)


def under(prefix: str, everything: State) -> "OrderedDict[str, Tensor]":
    state: Any = OrderedDict(
        (k.removeprefix(prefix), v) for k, v in everything.items() if k.startswith(prefix)
    )
    versions = getattr(everything, "_metadata", {}).items()
    state._metadata = {
        f"{k}.".removeprefix(prefix)[:-1]: v for k, v in versions if f"{k}.".startswith(prefix)
    }
    return state


def fitting_prefixes(everything: State, wanted: State) -> list[str]:
    """Those under which the most tensors have the model's names and shapes, if most do."""
    names, shapes = Counter[str](), Counter[str]()
    for key, value in everything.items():
        for start in (0, *(n + 1 for n, sign in enumerate(key) if sign in "./_:")):
            if key[start:] in wanted:
                names[key[:start]] += 1
                shapes[key[:start]] += value.shape == wanted[key[start:]].shape
    able = [prefix for prefix, count in names.items() if 2 * count > len(wanted)]
    return [one for one in able if shapes[one] == max(shapes[other] for other in able)]


def which_one(location: str, prefixes: list[str]) -> InputError:
    choices = (
        f"--weights {typed(location + CHOICE + (one.removesuffix('.') or USUAL))}"
        for one in prefixes
    )
    return InputError(
        f"{location} holds {len(prefixes)} sets of weights that fit this model\n"
        "  Say which you mean:\n    " + "\n    ".join(choices)
    )
