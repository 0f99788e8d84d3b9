"""Short tensors that are computed from constants alone, such as the steps of a diffusion model.

Their values are worked out beside the trace, so that `.int().tolist()` gives plain numbers.
"""

from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.shapes import version_of
from d2trace.capture.own_code.symbols import SYMBOLS
from d2trace.tracing.torch_private import pytree
from d2trace.tracing.torch_private.modes import real_tensors

_MOST = 256
_PURE = {"linspace", "arange", "to", "int", "long", "float", "double", "cpu", "flip", "getitem"}
_PURE |= {"add", "sub", "mul", "div", "radd", "rsub", "rmul", "pow", "round", "floor", "ceil"}


def follow(func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    if name.removeprefix("__").removesuffix("__") not in _PURE or "out" in kwargs:
        return
    if not isinstance(result, Tensor) or not all(isinstance(n, int) for n in result.shape):
        return
    if not 0 < result.numel() <= _MOST or not all(
        map(_is_fixed, pytree.tree_leaves((args, kwargs)))
    ):
        return
    args, kwargs = pytree.tree_map_only(Tensor, _plain, (args, kwargs))
    with real_tensors():
        plain = func(*args, **kwargs)
        vars(result)["d2trace_plain"] = plain, version_of(result)
        if plain.dtype in (torch.int64, torch.int32):  # as `known_values` keeps them
            vars(result)["d2trace_values"] = plain.numpy().astype(object), version_of(result)


def _plain(tensor: Tensor) -> Tensor | None:
    plain, version = getattr(tensor, "d2trace_plain", (None, None))
    return plain if plain is not None and version == version_of(tensor) else None


def _is_fixed(value: Any) -> bool:
    if isinstance(value, slice):
        return all(map(_is_fixed, (value.start, value.stop, value.step)))
    if isinstance(value, Tensor):
        return _plain(value) is not None
    # A subclass of float is the score threshold, which a loader may change.
    return type(value) is float or not isinstance(value, (float, *SYMBOLS))
