"""Traces a part for use on its own layers, and notes what the graph takes for granted."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.utils.checkpoint
from torch import fx, nn

from d2trace.errors import TraceError
from d2trace.symbolic.tracer import Tracer
from d2trace.symbolic.watch import Reads, is_tracing
from d2trace.tracing.patcher import Patcher
from d2trace.tracing.torch_private import patches
from d2trace.tracing.tracer import Refusal, has_hooks

Result = TypeVar("Result")


class _Checkpointing(Refusal):
    pass


class SwapTracer(Tracer):
    """With `lenient`, any inner module that cannot be traced becomes one node."""

    def __init__(
        self,
        lenient: bool,
        leaf_modules: Iterable[type | str] = (),
        wrapped_functions: Iterable[Callable[..., Any]] = (),
    ) -> None:
        super().__init__(leaf_modules, wrapped_functions)
        self.lenient, self.reads = lenient, Reads()

    def around_failures(self, root: nn.Module, trace: Callable[[], Result]) -> Result:
        while True:
            self.reads = Reads()
            try:
                return trace()
            except TraceError as error:
                may_keep_whole = self.lenient or isinstance(error.__cause__, _Checkpointing)
                if not (self.failed_in and may_keep_whole) or self.failed_in in self.leaf_paths:
                    raise
                self.leaf_paths.add(self.failed_in)
                if not isinstance(failed := root.get_submodule(self.failed_in), nn.Sequential):
                    self.leaf_types += (type(failed),)  # Rather than a trace for each of its kind.

    def install(self, patcher: Patcher, root: nn.Module) -> None:
        super().install(patcher, root)
        self.modes: dict[str, bool] = {}
        paths = {id(module): path for path, module in root.named_modules()}

        def note_read(module: nn.Module, name: str) -> Any:
            if id(module) in paths:
                path, reader = paths[id(module)], sys._getframe(2)  # Above the patch's switch.
                if name != "training":
                    self.reads.note(path, name, reader)
                elif path and not is_tracing(reader):
                    self.modes[path] = object.__getattribute__(module, name)
            return object.__getattribute__(module, name)

        patches.READS.apply(patcher, lambda *_: note_read)
        patcher.patch_everywhere({torch.utils.checkpoint.checkpoint: _refuse_checkpoint})

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        # Checkpointing, sharding and compiling each wrap a module, or replace how it is called.
        is_wrapper = type(m).__module__.startswith("torch.") and not isinstance(m, nn.Sequential)
        is_wrapped = "forward" in vars(m) or vars(m).get("_compiled_call_impl") is not None
        is_whole = is_wrapper or is_wrapped or isinstance(m, fx.GraphModule)
        return is_whole or super().is_leaf_module(m, module_qualified_name)

    def is_new_tensor(self, node: Any) -> bool:
        if getattr(node, "op", None) == "call_module":
            inside = self.root.get_submodule(node.target).modules()
            if any(has_hooks(one) or "forward" in vars(one) for one in inside):
                return False  # A hook may keep the result, and then sees what is added to it.
        return super().is_new_tensor(node)

    def record_module(
        self, module: nn.Module, path: str, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if not self.is_leaf_module(module, path):
            self.reads.inlined.add(path)
            self.modes[path] = module.training
        return super().record_module(module, path, forward, args, kwargs)


def _refuse_checkpoint(*args: Any, **kwargs: Any) -> None:
    raise _Checkpointing("a graph would lose this activation checkpoint")
