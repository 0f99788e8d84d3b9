"""How a model's layers connect, found by following tensors through one eager run."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from d2trace.errors import InputError
from d2trace.tracing.source import is_model_code
from d2trace.tracing.state import tensors_in

FORWARD_ONLY = ("view", "chunk", "permute")
Shape = tuple[int, ...]


@dataclass(eq=False)
class Step:
    """A layer (`kind` is its class), or the operators that a module runs between two layers."""

    path: str
    kind: str = ""
    operators: Counter[str] = field(default_factory=Counter)
    shapes: list[Shape] = field(default_factory=list)  # Of the first call's results.
    calls: int = 0
    source: str = ""
    inputs: list["Step"] = field(default_factory=list)


@dataclass
class LayerGraph:
    steps: list[Step]  # In running order, from the input to the output.
    modules: dict[str, Step]  # Every module that ran, down to the layers.


def follow(
    model: nn.Module,
    run: Callable[[torch.Tensor], Any],
    image: torch.Tensor,
    depth: int = 3,
    forward_only: Iterable[str] = (),
) -> LayerGraph:
    """Watch `run(image)`. Modules whose path has `depth` parts are not looked into.

    A forward-only operator or layer class gets no step: its results keep their input's producer.
    """
    names = {*FORWARD_ONLY, *forward_only}
    classes = {type(module).__name__ for module in model.modules()}
    for name in sorted(names - classes):
        if not any(hasattr(home, name) for home in (torch, torch.Tensor, nn.functional)):
            raise InputError(
                f"--forward-only: {name!r} is neither a torch operator nor a class in this model\n"
                "  Use a name as the picture shows it, such as flatten"
            )
    watcher = _Watcher(names)
    start = Step("", "input", shapes=[tuple(image.shape)])
    watcher.add(start, [], [image])
    with ExitStack() as stack:
        for path, module in model.named_modules():
            if path:
                whole = path.count(".") + 1 >= depth or _is_layer(module)
                enter = partial(watcher.enter, path, whole)
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(watcher.leave))
        with torch.no_grad(), watcher:
            results = tensors_in(run(image))
    watcher.add(Step("", "output", shapes=[tuple(t.shape) for t in results]), results, [])
    if watcher.error:
        raise watcher.error
    return LayerGraph(watcher.steps, watcher.modules)


def pass_on(name: str, producers: list[Any], outputs: int) -> list[Any]:
    """The producer of each output of a forward-only operator."""
    if len(producers) == 1:
        return producers * outputs
    if len(producers) == outputs:
        return producers
    raise InputError(
        f"{name} cannot be forward-only: it has {len(producers)} inputs and {outputs} outputs\n"
        "  Only one input, or one for each output, can be passed on. Leave it out of --forward-only"
    )


def _is_layer(module: nn.Module) -> bool:
    """True for a leaf, a convolution that holds its norm, and a pooler that holds its levels."""
    return not module._modules or isinstance(module, nn.Conv2d) or hasattr(module, "level_poolers")


class _Watcher(TorchFunctionMode):
    def __init__(self, forward_only: set[str]) -> None:
        super().__init__()
        self.forward_only = forward_only
        self.steps: list[Step] = []
        self.modules: dict[str, Step] = {}
        self.error: InputError | None = None  # Kept for later: a model may catch exceptions.
        # Each tensor is held, so that its id cannot pass to another.
        self.producers: dict[int, tuple[torch.Tensor, Step | None]] = {}
        self.stack: list[tuple[str, bool, list[torch.Tensor]]] = []
        self.group: Step | None = None

    def producer(self, tensor: torch.Tensor) -> Step | None:
        return self.producers.get(id(tensor), (None, None))[1]

    def in_layer(self) -> bool:
        return any(whole for _, whole, _ in self.stack)

    def add(self, step: Step, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        if step not in self.steps:
            self.steps.append(step)
        for source in map(self.producer, inputs):
            if source is not None and source is not step and source not in step.inputs:
                step.inputs.append(source)
        self.producers.update({id(tensor): (tensor, step) for tensor in outputs})

    def forward(self, name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        try:
            sources = pass_on(name, list(map(self.producer, inputs)), len(outputs))
        except InputError as error:
            self.error = self.error or error
        else:
            self.producers.update({id(t): (t, source) for t, source in zip(outputs, sources)})

    def enter(self, path: str, whole: bool, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.in_layer() and path not in self.modules:
            self.modules[path] = Step(path, type(module).__name__, source=_call_site())
        self.stack.append((path, whole, tensors_in((args, kwargs))))

    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        path, whole, inputs = self.stack.pop()
        if self.in_layer():
            return
        step, outputs = self.modules[path], tensors_in(result)
        step.shapes = step.shapes or [tuple(tensor.shape) for tensor in outputs]
        step.calls += 1
        if whole and step.kind in self.forward_only:
            self.forward(step.kind, inputs, outputs)
        elif whole:
            self.add(step, inputs, outputs)
            self.group = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.strip("_")
        outputs = tensors_in(args[0] if name == "setitem" else result)
        if self.in_layer() or not outputs:
            return result
        inputs = tensors_in((args, kwargs or {}))
        if name in self.forward_only:
            self.forward(name, inputs, outputs)
        elif any(map(self.producer, inputs)):  # Arithmetic on constants is not in the data's way.
            path = self.stack[-1][0] if self.stack else ""
            if self.group is None or self.group.path != path:
                self.group = Step(path)
            self.group.operators[name] += 1
            self.add(self.group, inputs, outputs)
        return result


def _call_site() -> str:
    frame: Any = sys._getframe()
    while frame and not is_model_code(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


def shapes_text(shapes: list[Shape]) -> str:
    if not shapes:
        return ""
    first = "x".join(map(str, shapes[0])) or "scalar"
    return first if len(shapes) == 1 else f"{first} +{len(shapes) - 1}"
