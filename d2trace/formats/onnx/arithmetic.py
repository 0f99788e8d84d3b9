"""Arithmetic that gives torch's and Python's results, where the exporter's does not.

It truncates `//` of sizes, divides integers in float32, and floors a quotient that is rounded
already, so that `1 // 0.1` is 10 and not 9.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx

from d2trace.capture.graph.editing import aten, calls
from d2trace.formats.onnx.safe_forms import form_of
from d2trace.tracing.torch_private import statically_known_true


def floor_sizes(module: fx.GraphModule) -> None:
    """ONNX's Div truncates. Its Mod has Python's sign, and leaves nothing to truncate."""
    for node in calls(module, operator.floordiv):
        top, bottom = fx.map_arg(node.args, lambda given: given.meta["val"])
        if statically_known_true(top >= 0) and statically_known_true(bottom >= 0):
            continue
        with module.graph.inserting_before(node):
            rest = module.graph.call_function(operator.mod, node.args)
            multiple = module.graph.call_function(operator.sub, (node.args[0], rest))
        rest.meta["val"] = top % bottom
        multiple.meta["val"] = top - rest.meta["val"]
        node.update_arg(0, multiple)


def _alike(one: Any, other: Any) -> list[Tensor]:
    """Both as tensors of the type that torch computes in."""
    dtype = torch.result_type(*(_plain(value) for value in (one, other)))
    return [_as_tensor(value, dtype) for value in (one, other)]


def _plain(value: Any) -> Any:
    return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(value), value)


def _as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=dtype)
    return value if value.dtype == dtype else aten._to_copy.default(value, dtype=dtype)


def _unless_alike_integers(one: Any, other: Any) -> bool:
    """For two integer tensors of one type, the exporter's form is right."""
    if not isinstance(one, Tensor) or not isinstance(other, Tensor):
        return True
    return one.dtype != other.dtype or one.is_floating_point()


def _falls_short(rest: Tensor, bottom: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (bottom < 0))


@form_of(aten.floor_divide.default, aten.floor_divide.Scalar, when=_unless_alike_integers)
def _floor_divide(top: Any, bottom: Any) -> Tensor:
    top, bottom = _alike(top, bottom)
    if not top.is_floating_point():
        return aten.floor_divide.default(top, bottom)
    rest = top.fmod(bottom)
    whole = ((top - rest) / bottom).round()
    whole = torch.where(_falls_short(rest, bottom), whole - 1, whole)
    return torch.where(bottom == 0, top / bottom, whole)


@form_of(
    aten.remainder.Tensor,
    aten.remainder.Scalar,
    aten.remainder.Scalar_Tensor,
    when=_unless_alike_integers,
)
def _remainder(top: Any, bottom: Any) -> Tensor:
    top, bottom = _alike(top, bottom)
    if not top.is_floating_point():
        return aten.remainder.Tensor(top, bottom)
    rest = top.fmod(bottom)
    return torch.where(_falls_short(rest, bottom), rest + bottom, rest)


@form_of(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(top: Any, bottom: Any, rounding_mode: str | None = None) -> Tensor:
    top, bottom = _alike(top, bottom)
    if rounding_mode == "floor":
        return _floor_divide(top, bottom)
    if rounding_mode is None:
        return top / bottom
    if top.is_floating_point():
        return (top / bottom).trunc()
    return aten.floor_divide.default(top - top.fmod(bottom), bottom)


def _shifts(*names: str) -> list[Any]:
    packets = [getattr(aten, name) for name in names]
    overloads = ("Tensor", "Scalar", "Tensor_Scalar")
    return [getattr(one, name) for one in packets for name in overloads if hasattr(one, name)]


def _is_signed(x: Tensor, _by: Any) -> bool:
    """The exporter shifts these as unsigned integers, of 64 bits too, which OpenVINO lacks."""
    return x.is_signed()


@form_of(*_shifts("__rshift__", "bitwise_right_shift"), when=_is_signed)
def _shift_right(x: Tensor, by: Any) -> Tensor:
    x, by = _alike(x, by)
    return _floor_divide(x, 2 ** by.clamp(max=torch.iinfo(x.dtype).bits - 2))


@form_of(*_shifts("__lshift__", "bitwise_left_shift"), when=_is_signed)
def _shift_left(x: Tensor, by: Any) -> Tensor:
    x, by = _alike(x, by)
    return x * 2**by


@form_of(
    aten.pow.Tensor_Scalar,
    when=lambda x, power: not x.is_floating_point() and type(power) is int and 0 < power < 32,
)
def _whole_power(x: Tensor, power: int) -> Tensor:
    """Runtimes compute a power in floats."""
    return functools.reduce(torch.mul, [x] * power).clone()


@form_of(
    aten.round.default,
    aten.floor.default,
    aten.ceil.default,
    aten.trunc.default,
    when=lambda x: not x.is_floating_point(),
)
def _already_whole(x: Tensor) -> Tensor:
    return x.clone()


def _logarithm(x: Tensor, base: int) -> Tensor:
    """Whole for a power of the base, which a quotient of two logarithms can miss by a bit."""
    logs = x.log()
    logs = logs / logs.new_full((), base).log()
    whole = logs.round()
    is_power = (logs - whole).abs() <= whole.abs() * (2 * torch.finfo(logs.dtype).eps)
    return torch.where(is_power, whole, logs)


form_of(aten.log2.default)(lambda x: _logarithm(x, 2))
form_of(aten.log10.default)(lambda x: _logarithm(x, 10))
