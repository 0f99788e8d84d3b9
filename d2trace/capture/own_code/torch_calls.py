"""Stands between the model's code and torch while it is traced."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from d2trace.capture.graph.shapes import fresh_size, note_rows, require
from d2trace.capture.own_code import counts, guesses, known_values, noise, schedules, symbols
from d2trace.capture.own_code import squeezes as unsure
from d2trace.capture.own_code.branches.aliases import Aliases
from d2trace.capture.own_code.branches.views import note_views
from d2trace.capture.own_code.findings import Findings, collecting
from d2trace.capture.own_code.free_sizes import FORMS
from d2trace.capture.own_code.loops import calls as on_rows
from d2trace.capture.own_code.loops.containers import rows_in
from d2trace.errors import first_line
from d2trace.models.named_devices import for_the_cpu
from d2trace.tracing.patcher import Patcher
from d2trace.tracing.torch_private import (
    FakeTensor,
    GuardOnDataDependentSymNode,
    detect_fake_mode,
    patches,
)
from d2trace.tracing.torch_private.shape_env import forget_sizes_of_ended_sides

# Functions that read an integer tensor among their arguments as a size.
_MAKERS = {"zeros", "ones", "empty", "full", "arange", "linspace", "eye"}
_METHODS = {
    *("view", "reshape", "expand", "repeat", "unflatten", "split", "split_with_sizes", "narrow"),
    *("topk", "kthvalue", "interpolate", "pad", "adaptive_avg_pool2d", "adaptive_max_pool2d"),
    *("new_zeros", "new_ones", "new_empty", "new_full"),
}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_TAKE_NUMBERS = {side + name for name in _OPERATORS + _COMPARISONS for side in ("", "r", "i")}
_MOST_GUESSES = 8


@contextmanager
def running_user_code(model: nn.Module, findings: Findings) -> Iterator[None]:
    """Enter this inside torch.export, so that it sees each call first."""
    with Patcher() as patcher, collecting(findings), _Mode(findings):
        findings.aliases = Aliases(findings, patcher)
        symbols.follow_python(patcher, findings)
        guesses.guess_at_conversions(patcher, findings)
        forget_sizes_of_ended_sides(patcher)
        patches.INFERENCE_MODE.apply(
            patcher,
            lambda stock, _: lambda block, *args: None if block.mode else stock(block, *args),
        )
        patcher.enter_context(model.register_forward_pre_hook(lambda *_: findings.noise.restart()))
        yield
        on_rows.refuse_changed_items(findings)


class _Mode(TorchFunctionMode):
    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self.findings = findings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, args, kwargs = for_the_cpu(func, args, kwargs or {})
        name = getattr(func, "__name__", "")
        unsure.check_squeezed(self.findings, func, args, kwargs)
        if name in ("__get__", "__set__") and func.__self__.__name__ == "data":
            return self._data(*args)
        if name == "__get__":
            return func(*args, **kwargs)
        if any(map(rows_in, (*args, *kwargs.values()))):
            with self:
                return on_rows.torch_call(name, args, kwargs)
        self.findings.aliases.poll()
        is_fake = args and isinstance(args[0], FakeTensor)
        if is_fake and name in ("squeeze", "squeeze_") and unsure.may_squeeze(*args, **kwargs):
            return unsure.squeezed(self.findings, name, *args, **kwargs)
        if is_fake and (value := self._to_python(name, args[0])) is not None:
            return value
        if (
            name in noise.DRAWS
            and (drawn := self.findings.noise.draw(func, args, kwargs)) is not None
        ):
            return drawn
        if name in _MAKERS or name in _METHODS:
            own = int(name in _METHODS)
            args = (*args[:own], *map(_as_sizes, args[own:]))
            kwargs = {key: v if key == "input" else _as_sizes(v) for key, v in kwargs.items()}
        elif name in ("__getitem__", "__setitem__"):
            if name == "__setitem__" and _is_that_part(*args):
                return None
            args = (args[0], _with_sizes_in_slices(index := args[1]), *args[2:])
            if _is_one_place(args[1]) and self.findings.loops and name == "__getitem__":
                # As a view, since a round may write through it.
                place = torch.where(index < 0, index + args[0].shape[0], index)
                args = args[0], fresh_size(place)
                require(args[1] < args[0].shape[0])
            elif _is_one_place(args[1]):  # torch would ask for its value
                result = func(args[0], args[1][None], *args[2:])
                if result is not None:
                    note_views(result := result[0], args[0])
                return result
        if name.strip("_") in _TAKE_NUMBERS:
            args = tuple(map(_truth_as_tensor, args))
        with unsure.failures_noticed(self.findings, name, args, kwargs):
            result = self._call(func, name, args, kwargs)
        if name == "__getitem__" and isinstance(result, Tensor) and result._is_view():
            result.d2trace_part_of = args[0], index
        note_rows(result)
        known_values.follow(name, args, kwargs, result)
        counts.follow(name, args, kwargs, result)
        schedules.follow(func, name, args, kwargs, result)
        return result

    def _data(self, tensor: Tensor, *new: Tensor) -> Any:
        """torch's tracer loses sight of a tensor's `data`."""
        if not new:
            return tensor.detach()
        is_alike = (str(tensor.shape), tensor.dtype) == (str(new[0].shape), new[0].dtype)
        if isinstance(tensor, nn.Parameter) and is_alike:
            tensor.copy_(new[0])  # `weights` works it out before the graph is saved
        else:
            self.findings.add("data")
        return None

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if func in FORMS and (result := FORMS[func](*args, **kwargs)) is not NotImplemented:
            return result
        for _ in range(_MOST_GUESSES):
            try:
                return func(*args, **kwargs)
            except GuardOnDataDependentSymNode as error:
                if name in ("unbind", "tolist"):
                    self.findings.add("count")
                else:
                    self.findings.add("operator", f"{name}: {first_line(error)}")
                guesses.settle(detect_fake_mode().shape_env, error.cond)
        return func(*args, **kwargs)

    def _to_python(self, name: str, tensor: Tensor) -> Any:
        """None for a call that does not leave torch."""
        if name in ("__repr__", "__format__"):
            return "?" if symbols.note_text(self.findings, unsure.caller()) else None
        if name in ("item", "tolist"):
            values = known_values.known(tensor)
            return counts.as_count(tensor) if values is None else getattr(values, name)()
        if name in ("numpy", "__array__"):
            self.findings.add("numpy")
            return guesses.array_like(tensor)
        if name in guesses.CONVERSIONS:
            value = known_values.known_number(tensor)
            if value is None and tensor.constant is not None:
                return None
            if isinstance(value, int):
                return float(value) if name == "__float__" else getattr(value, name)()
            return guesses.guess(self.findings, name, tensor if value is None else value)
        return None


def _is_one_place(index: Any) -> bool:
    return isinstance(index, FakeTensor) and not index.ndim and index.dtype == torch.int64


def _is_that_part(whole: Tensor, index: Any, value: Any) -> bool:
    """`x[:n] += 1` ends by writing a view to itself, with a length that looks like another."""
    source, taken_at = getattr(value, "d2trace_part_of", (None, None))
    if isinstance(index, slice) and isinstance(taken_at, slice):  # Python may build it twice
        bounds = [(one.start, one.stop, one.step) for one in (index, taken_at)]
        return source is whole and all(map(operator.is_, *bounds))
    return source is whole and taken_at is index


def _truth_as_tensor(value: Any) -> Any:
    return torch.full((), value, dtype=torch.bool) if isinstance(value, torch.SymBool) else value


def _as_sizes(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_sizes, value))
    if not isinstance(value, FakeTensor) or value.dtype not in (torch.int64, torch.int32):
        return value
    if (values := known_values.known(value)) is not None and values.ndim <= 1:
        return values.tolist()
    return value if value.ndim else value.item()


def _with_sizes_in_slices(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_with_sizes_in_slices, index))
    if isinstance(index, slice):
        return slice(*_as_sizes((index.start, index.stop, index.step)))
    known = known_values.known_number(index) if getattr(index, "ndim", None) == 0 else None
    return known if type(known) is int else index
