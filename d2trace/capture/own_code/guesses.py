"""Where Python needs a value that a graph cannot give: note it, guess, and look for more."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from d2trace.capture.own_code.findings import Findings
from d2trace.tracing.patcher import Patcher
from d2trace.tracing.source import is_library
from d2trace.tracing.torch_private import GuardOnDataDependentSymNode, patches
from d2trace.tracing.torch_private.shape_env import assume, expression

CONVERSIONS = {
    "__bool__": "truth",
    "__index__": "count",
    "__int__": "number",
    "__float__": "number",
}
_PLAIN = {"__bool__": bool, "__index__": int, "__int__": int, "__float__": float}


def guess_at_conversions(patcher: Patcher, findings: Findings) -> None:
    def guessing(stock: Callable[[Any], Any], name: str) -> Any:
        def convert(value: Any) -> Any:
            try:
                return stock(value)
            except GuardOnDataDependentSymNode:
                caller = sys._getframe(2)  # past the patcher's switch
                if is_library(caller.f_globals.get("__name__", "torch")):
                    raise
                return guess(findings, name, value)

        return None if stock is patches.absent else convert

    patches.CONVERSIONS.apply(patcher, guessing, CONVERSIONS)


def guess(findings: Findings, conversion: str, value: Any) -> Any:
    findings.add(CONVERSIONS[conversion])
    if conversion == "__bool__":
        # Each outcome in turn, so that a loop is entered and comes to an end.
        places = [(at.place.frame, at.place.line) for at in findings.obstacles if at.place]
        is_empty = isinstance(value, torch.SymBool) and isinstance(value.node.expr, sympy.Eq)
        return (places.count(places[-1]) % 2 == 1) != is_empty if places else False
    if isinstance(value, (Tensor, torch.SymFloat)):
        return _PLAIN[conversion](1)
    return _PLAIN[conversion](settle(value.node.shape_env, value.node.expr))


def settle(sizes: Any, unknown: Any) -> Any:
    """Pick a likely value for an expression, and hold the tracer to it."""
    picks = {}
    for symbol in unknown.free_symbols:
        bounds = sizes.var_to_range[symbol]
        likely = 64 if bounds.lower >= 1 and bounds.upper > 1000 else 2  # pixels, or detections
        picks[symbol] = min(max(likely, bounds.lower), bounds.upper)
    value = unknown.subs(picks)
    if isinstance(value, sympy.logic.boolalg.BooleanAtom):
        assume(sizes, unknown if value else sympy.Not(unknown))
        return bool(value)
    assume(sizes, sympy.Eq(unknown, value))
    return value


def array_like(tensor: Any) -> np.ndarray:
    sizes = tensor.fake_mode.shape_env
    shape = [int(settle(sizes, expression(size))) for size in tensor.shape]
    return np.ones(shape, str(tensor.dtype).removeprefix("torch."))
