"""torch functions whose rank, or whether they fail at all, depends on the image.

torch's tracer takes every free size for one that is neither 0 nor 1.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.shapes import content_symbols
from d2trace.capture.own_code import branches
from d2trace.capture.own_code.branches.reach import BETWEEN
from d2trace.capture.own_code.findings import Findings
from d2trace.tracing.probes import assert_fx_safe
from d2trace.tracing.source import own_place
from d2trace.tracing.torch_private import detect_fake_mode, pytree, statically_known_true

# With one element, these give the same whether or not its axis is there.
_ANY_RANK = {"view", "reshape", "flatten", "ravel", "numel", "atleast_1d", "index_select"}
_ANY_RANK |= {"dtype", "device", "is_cuda", "_version"}
_OVER_ALL = {"sum", "mean", "prod", "any", "all", "max", "min", "amax", "amin"}
_NEED_ROWS = {"max", "min", "amax", "amin", "argmax", "argmin", "aminmax", "median", "mode"}
_NEED_ROWS |= {"quantile"}
_FAIL_ON_VALUES = ("linalg_", "inverse", "cholesky", "one_hot", "bincount", "_assert")


def caller() -> FrameType | None:
    """Whoever called the torch function that is being traced."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (name := f"{frame.f_globals.get('__name__')}.").startswith(BETWEEN):
        if name.startswith(f"{branches.__name__}."):
            break
        frame = frame.f_back
    return frame


def _axes(input: Tensor, dim: Any = None) -> list[int]:
    axes = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return [axis % input.ndim for axis in axes] if input.ndim else []


def _is_open(size: Any) -> bool:
    return not (statically_known_true(size == 1) or statically_known_true(size != 1))


def may_squeeze(input: Tensor, dim: Any = None) -> bool:
    return any(_is_open(input.shape[axis]) for axis in _axes(input, dim))


def squeezed(findings: Findings, name: str, input: Tensor, dim: Any = None) -> Tensor:
    """Without the axes that are always 1. `check_squeezed` then watches how it is used."""
    result, has_rows = input.view(input.shape), False
    for axis in sorted(_axes(input, dim), reverse=True):
        if not _is_open(size := input.shape[axis]):
            result = result.squeeze(axis)
        elif content_symbols(size):
            has_rows = True
        else:
            assert_fx_safe(size != 1, "the image is so small that `squeeze` would drop an axis")
    if name == "squeeze_":
        findings.add("rank")
    elif has_rows:
        result.d2trace_squeezed_at = own_place()
    return result


def check_squeezed(findings: Findings, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    for given in (*args, *kwargs.values()):
        for one in given if type(given) in (list, tuple) else (given,):
            if isinstance(one, Tensor) and "d2trace_squeezed_at" in vars(one):
                is_property = getattr(func, "__name__", "") == "__get__"
                name = getattr(func.__self__ if is_property else func, "__name__", "")
                if name not in _ANY_RANK and not (
                    name in _OVER_ALL and len(args) + len(kwargs) == 1
                ):
                    findings.add("rank", place=vars(one).pop("d2trace_squeezed_at"))


@contextmanager
def failures_noticed(findings: Findings, name: str, args: Any, kwargs: Any) -> Iterator[None]:
    """Around a torch function. If a handler would catch its error, it must have none."""
    if not findings.handlers or not findings.catches(RuntimeError, IndexError):
        yield
        return
    frame, sizes = caller(), detect_fake_mode().shape_env
    checks = sizes.num_deferred_runtime_asserts
    may_fail = name.startswith(_FAIL_ON_VALUES) or _lacks_rows(name, args, kwargs)
    yield
    is_stand_in = frame is None or frame.f_globals["__name__"].startswith("d2trace.")
    if (may_fail or sizes.num_deferred_runtime_asserts > checks) and not is_stand_in:
        findings.may_raise(f"`{name.strip('_')}`", RuntimeError, IndexError)


def _lacks_rows(name: str, args: Any, kwargs: Any) -> bool:
    if not args or not isinstance(args[0], Tensor):
        return False
    counts = [size for size in args[0].shape if content_symbols(size)]
    if name in ("__getitem__", "__setitem__"):
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        for size, part in zip(args[0].shape, index):
            if isinstance(part, Tensor) and part.dtype != torch.bool:
                return True
            within = not isinstance(part, (int, torch.SymInt)) or _is_within(part, size)
            if not within:
                return True
        return False
    others = [one for one in pytree.tree_leaves((args[1:], kwargs)) if isinstance(one, Tensor)]
    if name in ("topk", "kthvalue", "select", "narrow"):
        return bool(counts)
    may_be_empty = not all(statically_known_true(size > 0) for size in counts)
    return name in _NEED_ROWS and may_be_empty and not others


def _is_within(index: Any, size: Any) -> bool:
    return statically_known_true(index < size) and statically_known_true(index >= -size)
