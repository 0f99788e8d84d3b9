"""Runs code on a CPU that names its device, as in `x.cuda()` or `device="cuda"`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_LIBRARIES = ("builtins", "d2trace", "detectron2", "torch", "torchao", "torchvision")


class CudaAsCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, args, kwargs = for_the_cpu(func, args, kwargs or {})
        return func(*args, **kwargs)


def for_the_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """A call of a torch function, with the CPU where it names a GPU."""
    if func is Tensor.cuda:
        return Tensor.to, (args[0], "cpu"), {}
    if func is Tensor.to:
        args = tuple("cpu" if _is_cuda(one) else one for one in args)
    return func, args, {**kwargs, "device": "cpu"} if _is_cuda(kwargs.get("device")) else kwargs


def _is_cuda(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def while_building() -> AbstractContextManager[Any]:
    """Where there is a GPU, the model may go on to run on it, with what it has put there."""
    return nullcontext() if torch.cuda.is_available() else CudaAsCpu()


def while_running(model: Any) -> AbstractContextManager[Any]:
    """For a model on the CPU that has code of its own. A trace sees to such calls itself."""
    if torch.compiler.is_compiling() or not isinstance(model, nn.Module):
        return nullcontext()
    packages = {type(one).__module__.partition(".")[0] for one in model.modules()}
    is_needed = packages.difference(_LIBRARIES) and all(one.is_cpu for one in model.parameters())
    return CudaAsCpu() if is_needed else nullcontext()
