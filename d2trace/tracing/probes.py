"""Tell symbolic tracing from every other way of running, and assert in a way that graphs keep."""

import sys
import warnings
from importlib import import_module
from types import FrameType, ModuleType
from typing import Any

import torch

from d2trace.tracing import torch_private
from d2trace.tracing.nodes import find_proxy, recorded
from d2trace.tracing.torch_private import assert_, assert_async
from d2trace.tracing.torch_private.modes import fx_is_tracing, has_fake_tensors, is_compiling


def is_fx_tracing() -> bool:
    """True under torch.fx symbolic tracing; false in eager, TorchScript, export and compile."""
    if torch.jit.is_scripting():  # noqa: SIM103 (TorchScript skips only a whole `else` branch)
        return False
    else:
        return not is_compiling() and fx_is_tracing() and not has_fake_tensors()


def assert_fx_safe(condition: Any, message: str) -> None:
    """Assert `condition` now, or in the graph that is being recorded.

    `condition` is a bool, a one-element tensor, or a string that is evaluated in the caller's
    frame. A string can hold what a traced value does not allow: `and`, `len`, `isinstance`.
    """
    if torch.jit.is_scripting():
        assert_(_scripted_truth(condition), message)
    else:
        if isinstance(condition, str):
            _assert_text(condition, message, sys._getframe(1))
        else:
            _assert_value(condition, message)


def _scripted_truth(condition: Any) -> bool:
    # TorchScript needs a branch for each type.
    if isinstance(condition, bool):
        return condition
    if isinstance(condition, int):
        return condition != 0
    if isinstance(condition, torch.Tensor):
        return bool(condition)
    raise TypeError("in TorchScript, assert_fx_safe takes a bool, an int or a tensor")


def _assert_value(condition: Any, message: str) -> None:
    if isinstance(condition, getattr(torch, "SymBool", ())):
        if not torch_private.statically_known_true(condition):
            # The first stays in every format, with its message. The second tells the tracer a fact.
            assert_async(torch.scalar_tensor(condition, dtype=torch.bool), message)
            torch_private.check(condition, lambda: message)
    elif isinstance(condition, torch.Tensor) and (is_compiling() or has_fake_tensors()):
        assert_async(condition, message)
    else:
        assert_(condition, message)


def _assert_text(text: str, message: str, frame: FrameType) -> None:
    # One namespace, so that a comprehension in the text sees the caller's locals too.
    scope = {**frame.f_globals, **frame.f_locals}
    code = compile(text.strip(), "<condition>", "eval")
    names = {*code.co_names, *(n for c in code.co_consts for n in getattr(c, "co_names", ()))}
    used = {name: scope[name] for name in sorted(names) if name in scope}
    if find_proxy(used) is None:
        _assert_value(eval(code, scope), message)
        return
    # A type test would look at the proxy rather than at the value it stands for.
    if not names & {"isinstance", "type", "is_tensor", "hasattr"} and " is " not in text:
        try:
            condition = eval(code, scope)
        except (torch.fx.proxy.TraceError, RuntimeError, TypeError):
            pass  # It needs real values, so the graph evaluates the text itself.
        else:
            _assert_value(condition, message)
            return
    modules = {name: v.__name__ for name, v in used.items() if isinstance(v, ModuleType)}
    values = {name: value for name, value in used.items() if name not in modules}
    try:
        assert_expression(text.strip(), message, values, modules)
    except (NotImplementedError, NameError):
        warnings.warn(
            f"the graph will not check {text!r}: it names an object that a graph cannot hold",
            stacklevel=3,
        )


@recorded(keep=True)
def assert_expression(
    text: str, message: str, values: dict[str, Any], modules: dict[str, str]
) -> None:
    scope = {**{name: import_module(path) for name, path in modules.items()}, **values}
    assert_(eval(text, scope), message)
