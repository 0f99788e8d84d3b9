"""Python's operators on traced sizes, numbers and truth values.

Each is recorded with Python's own meaning, in operators that every format has, or is refused with
the model's line. torch's own versions serve its kernels, and take shortcuts that do not hold here.
"""

import math
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch

from d2trace.capture.own_code.branches.reach import model_frames
from d2trace.capture.own_code.findings import Findings
from d2trace.tracing.patcher import Patcher, unpatched
from d2trace.tracing.probes import assert_fx_safe
from d2trace.tracing.source import model_places, own_place
from d2trace.tracing.torch_private import check, patches, statically_known_true

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBERS = (int, float, *SYMBOLS)
_FRACTIONS = (float, torch.SymFloat)
_TRUTHS = (bool, torch.SymBool)
_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow"]
_ARITHMETIC += ["lshift", "rshift", "and", "or", "xor"]
_COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
_UNARY = ["neg", "pos", "abs", "invert", "round", "ceil", "floor", "trunc"]
_OF_THE_TRACER = ("torch", "sympy")
_LARGEST_POWER = 8


def holds_symbols(value: Any) -> bool:
    if isinstance(value, (tuple, list, dict)):
        return any(map(holds_symbols, value.values() if isinstance(value, dict) else value))
    return isinstance(value, SYMBOLS)


def as_int(value: Any) -> Any:
    """A truth value as 0 or 1. Any other number stays as it is."""
    if not isinstance(value, torch.SymBool):
        return int(value) if isinstance(value, bool) else value
    number = _item(torch.full((), value, dtype=torch.bool).long())
    check(number >= 0)
    check(number <= 1)
    return number


def may_be_nan(*values: Any) -> bool:
    """Whether one holds a fraction that came out of a tensor, such as the mean of no rows."""
    fractions = (value for value in values if isinstance(value, torch.SymFloat))
    return any(not symbol.is_integer for one in fractions for symbol in one.node.expr.free_symbols)


def as_double(number: Any) -> torch.Tensor:
    if type(number) is float:  # ONNX's exporter would round the argument of `full` to float32
        return torch.tensor(number, dtype=torch.float64)
    is_whole = not isinstance(number, torch.SymFloat)
    return torch.full((), number, dtype=torch.int64 if is_whole else torch.float64).double()


def _item(tensor: torch.Tensor) -> Any:
    return torch.ops.aten.item.default(tensor)  # the method would give back a known value


def follow_python(patcher: Patcher, findings: Findings) -> None:
    """Installs every operator, for calls from outside torch."""
    rules = _Rules(findings)
    table: dict[str, Callable[..., Any]] = {
        **{f"__{name}__": partial(rules.binary, name) for name in (*_ARITHMETIC, *_COMPARISONS)},
        **{f"__r{name}__": partial(rules.reflected, name) for name in _ARITHMETIC},
        **{f"__{name}__": partial(rules.unary, name) for name in _UNARY},
        **dict.fromkeys(("__repr__", "__format__"), rules.text),
        "__hash__": lambda _value: rules.refuse("a set or a dict's key with", 0),
    }

    def operate(stock: Callable[..., Any], rule: Callable[..., Any], *args: Any) -> Any:
        caller = sys._getframe(2)  # past the patcher's switch
        if rules.busy or _package(caller) in _OF_THE_TRACER or args[0].node.is_constant():
            return stock(*args)
        rules.busy = True
        try:
            result = rule(*args)
            result = stock(*args) if result is NotImplemented else result
            rules.note_rounding(args, result)
            return result
        finally:
            rules.busy = False

    patches.OPERATORS.apply(
        patcher, lambda stock, name: partial(operate, stock, table[name]), table
    )
    for kind in SYMBOLS:
        patcher.patch(kind, "__deepcopy__", lambda value, _memo: value, default=lambda v, _: v)
    is_whole = partial(operate, unpatched(torch.SymFloat.is_integer), lambda x: math.floor(x) == x)
    patcher.patch(torch.SymFloat, "is_integer", is_whole)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def note_text(findings: Findings, frame: FrameType | None) -> bool:
    """`frame` wants a value as text. If it works for the model, capture will ask what for."""
    while frame is not None and (
        _package(frame) in sys.stdlib_module_names
        or frame.f_globals.get("__name__") in (__name__, Patcher.__module__)
    ):
        frame = frame.f_back
    if frame is None or _package(frame) in (*_OF_THE_TRACER, "d2trace"):
        return False
    inside = set(model_frames())
    findings.texts.append([at for at in model_places()[::-1] if at.frame in inside])
    return True


class _Rules:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.busy = False  # within a rule, operators are torch's

    def text(self, _value: Any, _spec: str = "") -> Any:
        return "?" if note_text(self.findings, sys._getframe()) else NotImplemented

    def refuse(self, what: str, guess: Any) -> Any:
        self.findings.add("symbol", what)
        return guess

    def note_rounding(self, args: tuple[Any, ...], result: Any) -> None:
        is_whole = isinstance(result, (torch.SymInt, torch.SymBool))
        if is_whole and any(isinstance(given, _FRACTIONS) for given in args):
            self.findings.roundings.append((result, str(own_place() or "")))

    def reflected(self, name: str, other: Any, one: Any) -> Any:
        return self.binary(name, one, other)

    def binary(self, name: str, one: Any, other: Any, modulus: Any = None) -> Any:
        if modulus is not None:
            return self.binary("mod", self.binary(name, one, other), modulus)
        if not isinstance(one, _NUMBERS) or not isinstance(other, _NUMBERS):
            return NotImplemented
        if name in ("and", "or", "xor"):
            return self._bitwise(name, one, other)
        one, other = as_int(one), as_int(other)
        if name in _COMPARISONS and may_be_nan(one, other):
            # On tensors, or the tracer would take `not x > 0` for `x <= 0`.
            return _item(getattr(operator, name)(as_double(one), as_double(other)).long()) != 0
        if name in ("truediv", "floordiv", "mod", "divmod"):
            return self._divide(name, one, other)
        if name in ("lshift", "rshift"):
            if type(other) is not int or other < 0 or isinstance(one, _FRACTIONS):
                return self.refuse("a shift by", one)
            return one * 2**other if name == "lshift" else one // 2**other
        result = self._power(one, other) if name == "pow" else getattr(operator, name)(one, other)
        size, window = getattr(other, "d2trace_rest_of", (None, None))
        if name == "sub" and type(one) is int and one == window:
            result.d2trace_gap_of = size, window
        return result

    def _bitwise(self, name: str, one: Any, other: Any) -> Any:
        if not isinstance(one, _TRUTHS) or not isinstance(other, _TRUTHS):
            if name == "and" and type(other) is int and other > 0 and not other & (other + 1):
                return as_int(one) % (other + 1)
            return self.refuse("a bitwise operator on", one)
        if name == "xor":
            return as_int(one) != as_int(other)
        for known, open_ in ((one, other), (other, one)):
            if type(known) is bool:  # ONNX's exporter takes no constant here
                return open_ if known == (name == "and") else known
        return getattr(operator, f"{name}_")(one, other)

    def _divide(self, name: str, top: Any, bottom: Any) -> Any:
        if isinstance(bottom, SYMBOLS) and not statically_known_true(bottom != 0):
            self.findings.may_raise("a division by zero", ZeroDivisionError)
            if isinstance(bottom, torch.SymInt):  # no runtime raises as Python does
                assert_fx_safe(bottom != 0, "division by zero")
        if name == "truediv":
            if (exact := _exact_quotient(top, bottom)) is not None:
                return exact
            result = top / bottom
            bottom = int(bottom) if isinstance(bottom, float) and bottom.is_integer() else bottom
            is_whole = not any(isinstance(part, _FRACTIONS) for part in (top, bottom))
            if is_whole and isinstance(result, torch.SymFloat) and _is_not_negative(bottom):
                result.d2trace_ratio = top, bottom
            return result
        if name == "mod" and isinstance(top, torch.SymInt) and type(bottom) is int and bottom > 0:
            return _rest(top, bottom)
        if not isinstance(top, _FRACTIONS) and not isinstance(bottom, _FRACTIONS):
            quotient, rest = lambda: top // bottom, lambda: top % bottom
        elif not isinstance(bottom, SYMBOLS) and abs(math.frexp(bottom)[0]) == 0.5:  # exact
            whole = torch.sym_float(math.floor(top / bottom))
            quotient, rest = lambda: whole, lambda: top - whole * bottom
        else:
            return self.refuse("a fraction's `//` or `%` on", (1, 1) if name == "divmod" else 1)
        if name == "divmod":
            return quotient(), rest()
        return quotient() if name == "floordiv" else rest()

    def _power(self, base: Any, exponent: Any) -> Any:
        if isinstance(base, SYMBOLS) and type(exponent) is int and 0 <= exponent <= _LARGEST_POWER:
            return math.prod([base] * exponent)  # TorchScript's power is a float
        is_negative = type(exponent) is int and exponent < 0
        if is_negative or isinstance(base, _FRACTIONS) or isinstance(exponent, _FRACTIONS):
            return torch.sym_float(base) ** torch.sym_float(exponent)
        return self.refuse("a whole power with", 1)

    def unary(self, name: str, value: Any, digits: Any = None) -> Any:
        value = as_int(value)
        if name in ("neg", "invert"):
            return -value if name == "neg" else -1 - value
        if name == "abs":
            return torch.sym_max(value, -value)
        is_whole = isinstance(value, torch.SymInt)
        if digits is not None and not (is_whole and type(digits) is int and digits >= 0):
            return self.refuse("rounding to digits of", value)
        if name == "pos" or is_whole:
            return value
        top, bottom = getattr(value, "d2trace_ratio", (None, None))
        # `ceil(height / 32)` in integers: no runtime rounds it, and the tracer can simplify it.
        if top is not None and (
            name in ("ceil", "floor") or name == "trunc" and _is_not_negative(top)
        ):
            return (top + bottom - 1 if name == "ceil" else top) // bottom
        return NotImplemented


def _rest(top: Any, bottom: int) -> Any:
    """`(w - size % w) % w` pads to whole windows. In this form the tracer sees that it does."""
    size, window = getattr(top, "d2trace_gap_of", (None, None))
    if window == bottom:
        return (size + window - 1) // window * window - size
    if isinstance(rest := top % bottom, torch.SymInt):
        rest.d2trace_rest_of = top, bottom
    return rest


def _exact_quotient(top: Any, bottom: Any) -> Any:
    """Of whole numbers that leave no rest, as in `int(windows / (height * width / 7 / 7))`."""
    top, bottom = (getattr(one, "d2trace_whole", one) for one in (top, bottom))
    if any(isinstance(one, _FRACTIONS) for one in (top, bottom)):
        return None
    if not (statically_known_true(bottom > 0) and statically_known_true(top % bottom == 0)):
        return None
    if isinstance(result := torch.sym_float(whole := top // bottom), torch.SymFloat):
        result.d2trace_whole, result.d2trace_ratio = whole, (whole, 1)
    return result


def _is_not_negative(value: Any) -> bool:
    return statically_known_true(value >= 0)
