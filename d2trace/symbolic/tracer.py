"""The strict tracer, taught detectron2's layers and structures."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

import torch.fx
from torch import nn

from d2trace.tracing.patcher import Patcher
from d2trace.tracing.tracer import StrictTracer


class Tracer(StrictTracer):
    """A torch.fx.Tracer for detectron2 modules, and for any others.

    Its graph fits the traced module itself: `torch.fx.GraphModule(module, tracer.trace(module))`.
    There, detectron2's `Conv2d` is one node with its norm and activation. `symbolic_trace` gives
    each its own node, and returns a drop-in replacement.

    Args:
        leaf_modules: classes, or paths of modules, that each become one node.
        wrapped_functions: module-level functions that each become one node.
    """

    def __init__(
        self,
        leaf_modules: Iterable[type | str] = (),
        wrapped_functions: Iterable[Callable[..., Any]] = (),
    ) -> None:
        super().__init__(leaf_modules, wrapped_functions)
        if known := components():
            self.leaf_types += known.LEAVES
            self.wrapped_functions += known.WRAPPED
            self.new_tensor_layers += known.NORMS

    def trace(self, root: Any, concrete_args: Mapping[str, Any] | None = None) -> torch.fx.Graph:
        lengths = known.list_lengths(root) if (known := components()) else {}
        names = inspect.signature(root.forward).parameters if lengths else ()
        usual = {name: [torch.fx.PH] * n for name, n in lengths.items() if name in names}
        return super().trace(root, {**usual, **(concrete_args or {})})

    def install(self, patcher: Patcher, root: nn.Module) -> None:
        super().install(patcher, root)
        if known := components():
            known.install(patcher)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        known = components()
        return super().is_leaf_module(m, module_qualified_name) or (
            known is not None and known.is_plain_conv(m)
        )

    def create_arg(self, a: Any) -> Any:
        return super().create_arg(known.rebuild(a, self) if (known := components()) else a)


def components() -> Any:
    """What we know of detectron2, or None when it is not loaded and so cannot be in a model."""
    if sys.modules.get("detectron2") is None:
        return None
    return import_module("d2trace.symbolic.components")
