"""A torch.fx.Tracer that refuses, with the line at fault, where the stock one would guess."""

import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.fx
from torch import nn
from torch.fx import PH

from d2trace.errors import D2TraceError, InputError, TraceError
from d2trace.tracing import nodes
from d2trace.tracing.overrides import overrides_applied
from d2trace.tracing.patcher import Patcher, unpatched
from d2trace.tracing.proxy import Proxy
from d2trace.tracing.source import blame, is_asserting
from d2trace.tracing.state import CONSTANT_PREFIX, effects_undone
from d2trace.tracing.torch_private import BatchNorm, ConvNd, assert_, patches

Function = Callable[..., Any]
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

_one_at_a_time = threading.RLock()  # FX patches nn.Module for the whole process.
_WAYS_OUT = (
    "\n  Keep that code whole with leaf_modules=[...] or wrapped_functions=[...],"
    "\n  or give it a traceable stand-in with d2trace.symbolic_override."
)


class Refusal(Exception):
    """Code that a graph would get wrong. `trace` adds where it is."""


class StrictTracer(torch.fx.Tracer):
    """
    Args:
        leaf_modules: classes, or paths of modules, that each become one node.
        wrapped_functions: module-level functions that each become one node.
    """

    proxy_buffer_attributes = True  # Or arithmetic on a buffer would be frozen into the graph.
    keeps_in_place = False  # Records `+=` as it is even where `+` would give the same.
    new_tensor_layers: tuple[type, ...] = (ConvNd, BatchNorm, nn.GroupNorm, nn.Linear)

    def __init__(
        self, leaf_modules: Iterable[type | str] = (), wrapped_functions: Iterable[Function] = ()
    ) -> None:
        super().__init__()
        leaves = list(leaf_modules)
        self.leaf_types = tuple(leaf for leaf in leaves if isinstance(leaf, type))
        self.leaf_paths = {leaf for leaf in leaves if isinstance(leaf, str)}
        self.wrapped_functions = list(wrapped_functions)
        if not all(isinstance(leaf, (type, str)) for leaf in leaves):
            raise InputError("leaf_modules takes classes and module paths, not module objects")

    def trace(self, root: Any, concrete_args: Mapping[str, Any] | None = None) -> torch.fx.Graph:
        """Trace `root` in its present mode.

        `concrete_args` fixes arguments by name. A list or dict of `torch.fx.PH` fixes only the
        length or the keys. The graph checks each of these when it is called.
        """
        module = root if isinstance(root, nn.Module) else nn.Module()
        if unknown := self.leaf_paths - {path for path, _ in module.named_modules()}:
            raise InputError(
                f"leaf_modules: there is no module {min(unknown)!r}\n"
                "  named_modules() of the traced module lists the paths"
            )
        self.lazy_reads: list[Any] = []
        self.thread = threading.get_ident()
        self.failed_in = ""
        name = getattr(root, "__name__", type(root).__name__)
        try:
            with (
                _one_at_a_time,
                effects_undone(module) as effects,
                torch.enable_grad(),
                Patcher() as patcher,
            ):
                self.install(patcher, module)
                with overrides_applied():
                    graph = super().trace(root, dict(concrete_args or {}))
        except D2TraceError:
            raise
        except Exception as error:
            where = f" at {self.failed_in}" if self.failed_in else ""
            reason = error if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
            message = f"cannot trace {name}{where}: {reason}{blame(error)}{_WAYS_OUT}"
            raise TraceError(message) from error
        finally:
            self.lazy_reads = []
        if effects:
            raise TraceError(
                f"cannot trace {name}: its forward {effects[0]}, which a graph would not repeat"
                + _WAYS_OUT
            )
        return graph

    def install(self, patcher: Patcher, root: nn.Module) -> None:
        """Put in place the stand-ins that hold during one trace."""
        homes = {cls.__module__ for module in root.modules() for cls in type(module).__mro__}
        for home in homes - {"builtins", "abc", "typing"}:
            if home in sys.modules and home.split(".")[0] not in ("torch", "d2trace"):
                patcher.patch(sys.modules[home], "len", _len, default=len)
                patcher.patch(sys.modules[home], "isinstance", _isinstance, default=isinstance)
        patches.AUTOCAST.apply(patcher, lambda *_: _refuse_autocast)
        patches.JOINS.apply(patcher, lambda stock, _: partial(_join, stock))
        if self.wrapped_functions:
            patcher.patch_everywhere({f: self._recorder(f) for f in self.wrapped_functions})

    def _recorder(self, function: Function) -> Function:
        function = unpatched(function)
        nodes.keep_calls(function)  # It may work by changing its arguments.

        def record(*args: Any, **kwargs: Any) -> Proxy:
            proxy = self.create_proxy("call_function", function, args, kwargs)
            proxy.node.meta["is_wrapped"] = True  # Keeps it whole when another tool retraces.
            return proxy

        return record

    def create_args_for_root(
        self, root_fn: Function, is_module: bool, concrete_args: Any = None
    ) -> tuple[Function, list[Any]]:
        # FX's own renames fixed arguments, so callers could no longer pass them by keyword.
        forward = self.root.forward if is_module else root_fn
        signature = inspect.signature(forward)
        named = {
            name: parameter
            for name, parameter in signature.parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        if unknown := set(concrete_args) - set(named):
            raise InputError(
                f"concrete_args: forward has no argument {min(unknown)!r}; it has {list(named)}"
            )
        values = {}
        for name, parameter in named.items():
            default = () if parameter.default is parameter.empty else (parameter.default,)
            values[name] = self.create_proxy("placeholder", name, default, {})
        for name, fixed in concrete_args.items():
            values[name] = self._fix(values[name], fixed, name)
        bound = inspect.BoundArguments(signature, values)  # type: ignore[arg-type]
        return lambda: forward(*bound.args, **bound.kwargs), []

    def _fix(self, value: Proxy, fixed: Any, name: str) -> Any:
        if fixed is PH:
            return value
        if type(fixed) in (list, tuple):
            nodes.check_length(value, len(fixed), name)
            return type(fixed)(self._fix(value[i], item, name) for i, item in enumerate(fixed))
        if isinstance(fixed, dict):
            nodes.check_keys(value, list(fixed), name)
            return {key: self._fix(value[key], item, name) for key, item in fixed.items()}
        if not isinstance(fixed, (bool, int, float, str, type(None))):
            raise InputError(
                f"concrete_args: {name!r} cannot be fixed to a {type(fixed).__name__}\n"
                "  Use a number, a string, None, torch.fx.PH, or a list or dict of those"
            )
        nodes.check_equal(value, fixed, name)
        return fixed

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return (
            isinstance(m, self.leaf_types)
            or module_qualified_name in self.leaf_paths
            or has_hooks(m)  # They must run at every call.
            or super().is_leaf_module(m, module_qualified_name)
        )

    def call_module(self, m: nn.Module, forward: Function, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self.thread:
            return forward(*args, **kwargs)
        path = self.path_of_module(m)
        try:
            return self.record_module(m, path, forward, args, kwargs)
        except Exception:
            self.failed_in = self.failed_in or path
            raise

    def record_module(
        self, module: nn.Module, path: str, forward: Function, args: Any, kwargs: Any
    ) -> Any:
        return super().call_module(module, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        if threading.get_ident() != self.thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def proxy(self, node: torch.fx.Node) -> Proxy:
        return Proxy(node, self)

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **named: Any
    ) -> torch.fx.Node:
        if not torch.is_grad_enabled():
            raise Refusal("a graph would lose this no_grad block or autograd.Function backward")
        if target is torch.relu_:  # The same operator, in the spelling that FX tools match.
            target, kwargs = nn.functional.relu, {"inplace": True}
        if kind in ("call_method", "call_function") and args and _is_constant(args[0]):
            name = target if isinstance(target, str) else target.__name__
            if name.endswith("_") and name not in ("__getitem__", "and_", "or_"):
                raise Refusal("it writes to a tensor that the graph would keep between calls")
        return super().create_node(kind, target, args, kwargs, *more, **named)

    def is_new_tensor(self, node: Any) -> bool:
        """Is this surely a tensor with memory of its own?"""
        if not isinstance(node, torch.fx.Node):
            return False
        if node.op == "call_module":
            return isinstance(self.root.get_submodule(node.target), self.new_tensor_layers)
        return node.target is operator.add and any(map(self.is_new_tensor, node.args))

    def to_bool(self, obj: Proxy) -> bool:
        frame = sys._getframe(2)  # Above Proxy.__bool__.
        if not is_asserting(frame):
            raise Refusal("it branches on a size or a value that is not known while tracing")
        assert_(obj, f"assertion failed in {frame.f_code.co_name}, line {frame.f_lineno}")
        return True

    def iter(self, obj: Proxy) -> Any:
        raise Refusal(
            "it loops over a value of unknown length; for an argument, state the length with "
            "concrete_args={name: [torch.fx.PH] * length}"
        )


def has_hooks(module: nn.Module) -> bool:
    return any(map(vars(module).get, HOOKS))


def _is_constant(node: Any) -> bool:
    return getattr(node, "op", "") == "get_attr" and node.target.startswith(CONSTANT_PREFIX)


def _join(function: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensors, torch.fx.Proxy):
        return tensors.tracer.create_proxy("call_function", function, (tensors, *args), kwargs)
    return function(tensors, *args, **kwargs)


def _len(value: Any) -> Any:
    return nodes.length(value) if isinstance(value, torch.fx.Proxy) else len(value)


def _isinstance(value: Any, types: Any) -> bool:
    if isinstance(value, torch.fx.Proxy) and not isinstance(value, types):
        if not value.tracer.is_new_tensor(value.node):
            raise Refusal("it tests the type of a value that is not known while tracing")
        return issubclass(torch.Tensor, types)
    return isinstance(value, types)


def _refuse_autocast(context: Any) -> None:
    raise Refusal("a graph would lose this autocast block")
