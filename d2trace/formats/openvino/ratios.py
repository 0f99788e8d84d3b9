"""Fractions as two integers, for as long as that rounds and compares just as float64 does."""

import bisect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from d2trace.formats.onnx.failed_checks import TOO_WIDE
from d2trace.tracing.torch_private import assert_async

_LONGEST_DECIMAL = 10_000
_LARGEST = 2**31 - 256  # the last float32 that surely stands for an int32
_WIDE = 2**29  # numbers are doubled until they reach it
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


class Inexact(Exception):
    """Python's result may depend on a rounding error."""


class Rounded(IntEnum):
    NEVER = 0
    ONCE = 1  # so it is the nearest float, and equal ratios are equal floats
    THEN_SHIFTED = 2  # still without error wherever a float can hold the true value
    FOR_GOOD = 3  # on the right side of every half and whole number, and no more than that


@dataclass(frozen=True)
class Ratio:
    """Each part is an int or a 0-D tensor of one. `bottom` is positive."""

    top: Any
    bottom: Any = 1
    rounded: Rounded = Rounded.NEVER


def ratio_of(number: float) -> Ratio:
    if not abs(number) < _LARGEST:
        raise Inexact
    near = Fraction(number).limit_denominator(_LONGEST_DECIMAL)
    if float(near) != number or abs(near.numerator) >= _LARGEST:
        raise Inexact
    return Ratio(*near.as_integer_ratio(), Rounded.NEVER if near == number else Rounded.ONCE)


def check_fits(estimate: Tensor | float) -> None:
    fits = abs(estimate) < _LARGEST
    if isinstance(fits, Tensor):
        assert_async(fits, TOO_WIDE)
    elif not fits:
        raise Inexact


def _checked(operation: Callable[[Any, Any], Any], one: Any, other: Any) -> Any:
    sizes = [part.float() if isinstance(part, Tensor) else float(part) for part in (one, other)]
    check_fits(operation(*sizes))
    return operation(one, other)


def _times(one: Any, other: Any) -> Any:
    if any(type(part) is int and part == 1 for part in (one, other)):
        return other if type(one) is int and one == 1 else one
    return _checked(operator.mul, one, other)


def _excess(one: Ratio, other: Ratio) -> Any:
    """The top of `one - other`."""
    return _checked(operator.sub, _times(one.top, other.bottom), _times(other.top, one.bottom))


def _is_power_of_two(ratio: Ratio) -> bool:
    parts = (ratio.top, ratio.bottom)
    return all(type(part) is int and abs(math.frexp(part)[0]) == 0.5 for part in parts)


def _negative(ratio: Ratio) -> Ratio:
    return replace(ratio, top=-ratio.top)


def _difference(one: Ratio, other: Ratio) -> Ratio:
    if one.rounded and other.rounded or Rounded.FOR_GOOD in (one.rounded, other.rounded):
        raise Inexact
    rounded = Rounded.THEN_SHIFTED if one.rounded or other.rounded else Rounded.NEVER
    return Ratio(_excess(one, other), _times(one.bottom, other.bottom), rounded)


def _product(one: Ratio, other: Ratio) -> Ratio:
    exact, loose = sorted((one, other), key=lambda ratio: ratio.rounded)
    if exact.rounded or loose.rounded == Rounded.FOR_GOOD:
        raise Inexact
    product = Ratio(_times(one.top, other.top), _times(one.bottom, other.bottom), loose.rounded)
    if not loose.rounded or _is_power_of_two(exact):
        return product
    if isinstance(loose.top, Tensor) or isinstance(loose.bottom, Tensor):
        raise Inexact
    return _with_error(product, Fraction(loose.top, loose.bottom))


def _with_error(product: Ratio, factor: Fraction) -> Ratio:
    """`170 * 0.7` is just under 119, as the float is just under 0.7. But `10 * 0.7` is 7."""
    stretch = Fraction(float(factor)) / factor

    def is_off(halves: int) -> bool:
        return float(halves * stretch) != halves

    # From one power of two to the next, the error grows and the floats' spacing does not.
    first = _WIDE + 1 + bisect.bisect(range(_WIDE + 1, 2 * _WIDE), False, key=is_off)
    doubled = _times(2, abs(product.top))
    halves = torch.floor_divide(doubled, product.bottom)
    widened = halves * 2 ** (halves - 2 ** torch.arange(1, 30) < 0).long().sum(0)
    off = (widened - first >= 0).long() + (widened - _WIDE == 0).long() * int(is_off(_WIDE))
    off = off * (doubled - halves * product.bottom == 0).long() * (1 if stretch > 1 else -1)
    top = _times(4, product.top) + off * _sign(product.top)
    return Ratio(top, _times(4, product.bottom), Rounded.FOR_GOOD)


def _quotient(one: Ratio, other: Ratio) -> Ratio:
    if _is_power_of_two(other) and one.rounded != Rounded.FOR_GOOD:
        rounded = one.rounded
    elif one.rounded or other.rounded:
        raise Inexact
    else:
        rounded = Rounded.ONCE
    top = _times(_times(one.top, other.bottom), _sign(other.top))
    return Ratio(top, _times(one.bottom, abs(other.top)), rounded)


def _sign(value: Any) -> Any:
    return 1 - 2 * (value < 0).long() if isinstance(value, Tensor) else 1 - 2 * (value < 0)


def _larger(one: Ratio, other: Ratio) -> Ratio:
    first = _compared(operator.gt)(one, other).long()
    top, bottom = (
        first * mine + (1 - first) * theirs
        for mine, theirs in ((one.top, other.top), (one.bottom, other.bottom))
    )
    return Ratio(top, bottom, max(one.rounded, other.rounded))


def _compared(comparison: Callable[[Any, Any], Tensor]) -> Callable[[Ratio, Ratio], Tensor]:
    def compare(one: Ratio, other: Ratio) -> Tensor:
        better, worse = sorted((one, other), key=lambda ratio: ratio.rounded)
        if better.rounded and worse.rounded > Rounded.ONCE:
            raise Inexact
        is_in_halves = type(better.bottom) is int and better.bottom <= 2
        if worse.rounded == Rounded.FOR_GOOD and not is_in_halves:
            raise Inexact
        return comparison(_excess(one, other), 0)

    return compare


def _floor(ratio: Ratio) -> Tensor:
    return torch.floor_divide(ratio.top, ratio.bottom)


def _truncated(ratio: Ratio) -> Tensor:
    return _floor(replace(ratio, top=abs(ratio.top))) * _sign(ratio.top)


def _nearest(ratio: Ratio, _digits: None = None) -> Tensor:
    """A half goes to the even neighbour."""
    below = _floor(ratio)
    rest = ratio.top - below * ratio.bottom
    return below + (rest - (ratio.bottom - rest) + below.remainder(2) > 0).long()


OPERATIONS: dict[Any, Callable[..., Any]] = {
    torch.sym_float: lambda ratio: ratio,
    operator.pos: lambda ratio: ratio,
    operator.neg: _negative,
    operator.abs: lambda ratio: replace(ratio, top=abs(ratio.top)),
    operator.add: lambda one, other: _difference(one, _negative(other)),
    operator.sub: _difference,
    operator.mul: _product,
    operator.truediv: _quotient,
    torch.sym_max: _larger,
    torch.sym_min: lambda one, other: _negative(_larger(_negative(one), _negative(other))),
    math.floor: _floor,
    math.ceil: lambda ratio: -_floor(_negative(ratio)),
    math.trunc: _truncated,
    torch.sym_int: _truncated,
    round: _nearest,
    **{comparison: _compared(comparison) for comparison in _COMPARISONS},
}
