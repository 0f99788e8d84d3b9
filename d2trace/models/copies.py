"""Copies a model as it is: edited graphs, hooks and kept activations included."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from d2trace.errors import InputError

Module = TypeVar("Module", bound=nn.Module)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, DataParallel or torch.compile."""
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return unwrapped(model.module)
    return unwrapped(model._modules["_orig_mod"]) if "_orig_mod" in model._modules else model


def cpu_copy(model: Module) -> Module:
    """A deep copy whose tensors go straight to the CPU, so that it takes no GPU memory."""
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        if parameter.device.type != "cpu":
            memo[id(parameter)] = nn.Parameter(_on_cpu(parameter), parameter.requires_grad)
    graphs = {path: m for path, m in model.named_modules() if isinstance(m, fx.GraphModule)}
    for path, graph in graphs.items():
        if _statements(graph.graph.python_code("self").src) != _statements(graph.code):
            name = f"model.{path}" if path else "the model"
            raise InputError(
                f"the graph of {name} was edited, and its code still is the old one\n"
                f"  Call {name}.recompile() first."
            )
    try:
        with _TensorsToCpu():
            twin = copy.deepcopy(model, memo)
            for graph in graphs.values():
                # A GraphModule's own copy drops its hooks, and whatever its graph does not read.
                if not {"_origin", "_swap"} & vars(graph).keys():
                    vars(memo[id(graph)]).update(copy.deepcopy(vars(graph), memo))
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"the model holds something that cannot be copied: {error}\n"
            "  Set that attribute to None while you export."
        ) from error
    return twin


def _statements(code: str) -> list[str]:
    return [line for line in code.splitlines() if line.startswith(" ") and line.strip()]


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


class _TensorsToCpu(TorchFunctionMode):
    """Also copies results of earlier calls, such as a pruned weight, which torch refuses to."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not (args[0].is_leaf and args[0].is_cpu):
            return _on_cpu(args[0])
        return func(*args, **(kwargs or {}))
