"""Readies traced parts and pruned layers for capture. What they compute stays as it is."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils import prune

from d2trace.capture.module.retracing import show_to_the_tracer, undo_tuning
from d2trace.capture.quantized.simulate import simulate_in_float
from d2trace.models.structures import ROIPooler
from d2trace.symbolic.part import TracedPart
from d2trace.symbolic.trace import symbolic_trace
from d2trace.tracing import nodes
from d2trace.tracing.patcher import Patcher
from d2trace.tracing.probes import assert_fx_safe
from d2trace.tracing.torch_private import assert_, patches


def make_traceable(model: nn.Module) -> None:
    """Changes `model`, which must be a private copy."""
    simulate_in_float(model)
    undo_tuning(model)
    for path, module in list(model.named_modules(remove_duplicate=False)):
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):  # a stored weight can be tuned
                prune.remove(module, hook._tensor_name)
        if _is_unedited_pooler(module):  # the stock one has a stand-in that suits every runtime
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, module._origin.module)
        elif path.rpartition(".")[2] == "_guards_fn":
            module.forward = functools.partial(_guards_as_checks, module.forward)
        elif isinstance(module, fx.GraphModule):
            for node in list(module.graph.nodes):
                if _only_counts_batches(node):
                    module.graph.erase_node(node)
                elif node.op == "call_function":
                    node.target = _under_capture(node.target)
            module.recompile()
    show_to_the_tracer(model)


def _is_unedited_pooler(module: nn.Module) -> bool:
    if not isinstance(module, TracedPart) or type(module._origin.module) is not ROIPooler:
        return False
    original = module._origin.module
    return (
        not (module._forward_hooks or module._forward_pre_hooks)
        and list(module.level_poolers.children()) == list(original.level_poolers)
        and module.code == symbolic_trace(original).code
    )


def _guards_as_checks(guards: Callable[..., None], *inputs: Any) -> None:
    """What torch.export assumed of a part's sizes becomes a check in the graph."""

    def checked(condition: Any, message: str) -> None:
        (assert_fx_safe if isinstance(condition, torch.SymBool) else assert_)(condition, message)

    with Patcher() as patcher:
        patches.GUARDS.apply(patcher, lambda *_: checked)
        guards(*inputs)


def _only_counts_batches(node: fx.Node) -> bool:
    """torch.export records this for a norm in training, and it stays when the mode changes."""
    is_count = node.target is torch.ops.aten.add_.Tensor and not node.users
    return is_count and str(getattr(node.args[0], "target", "")).endswith("num_batches_tracked")


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *mode: Any) -> Any:
    return nn.functional.batch_norm(x, mean, variance, weight, bias, *mode[:3])


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) else value.__len__()


def _under_capture(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph holds its functions themselves, and stand-ins are found by name."""
    if function is nodes.length:
        return _length
    if function is torch.ops.aten.batch_norm.default:
        return _batch_norm
    if function is assert_:
        return assert_fx_safe
    home, name = sys.modules.get(function.__module__), function.__name__
    if not inspect.isfunction(function) or getattr(home, name, None) is not function:
        return function
    if function.__module__.partition(".")[0] == "torch":  # its code calls these by name already
        return function

    @functools.wraps(function)
    def by_name(*args: Any, **kwargs: Any) -> Any:
        return getattr(home, name)(*args, **kwargs)

    return by_name
