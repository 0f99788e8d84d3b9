"""torch.export, set up for sizes that have no example value."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor, fx, nn

from d2trace.capture.graph.program import to_graph_module
from d2trace.errors import InputError, tell
from d2trace.tracing import torch_private
from d2trace.tracing.quiet import quiet

TESTED_TORCH = ("2.8", "2.10", "2.14")
_one_at_a_time = threading.RLock()  # torch.export keeps its state in globals


def require_capture_support() -> None:
    if torch.__version__ < TESTED_TORCH[0]:
        raise InputError(
            f"capturing a whole model needs torch {TESTED_TORCH[0]} or newer, and "
            f"this is {torch.__version__}\n  Export in a newer environment: the checkpoint carries "
            "over. d2trace.symbolic_trace works on this one."
        )
    _note_untested(str(torch.__version__))


@functools.cache
def _note_untested(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in TESTED_TORCH:
        tell(f"d2trace is tested on torch {', '.join(TESTED_TORCH)}, and not on this {version}")


def name_inputs(module: nn.Module, names: Sequence[str]) -> None:
    """Gives `module` a `forward` with these parameters, after which torch.export names the graph's
    inputs. It passes them to `module.run`, as a dict."""

    def forward(self: Any, *tensors: Tensor) -> dict[str, Tensor]:
        return self.run(dict(zip(names, tensors)))

    forward.__wrapped__ = named = functools.partial(forward)  # type: ignore[attr-defined]
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("adapter", *names)]
    named.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})


def export_graph(
    module: nn.Module,
    examples: dict[str, Tensor],
    free_axes: dict[str, dict[int, tuple[str, int, int]]],
) -> fx.GraphModule:
    """`free_axes` gives, for each input and axis that may vary, a name and the least and most."""
    shapes = {
        name: {
            axis: torch.export.Dim(label, min=low, max=high)
            for axis, (label, low, high) in axes.items()
        }
        for name, axes in free_axes.items()
    }
    with exporting(), torch.no_grad():
        program = torch.export.export(
            module, tuple(examples.values()), dynamic_shapes=shapes, strict=False
        )
    return to_graph_module(program)


@contextmanager
def exporting() -> Iterator[None]:
    """The scope for anything that sends symbolic tensors through torch's operators."""
    from d2trace.capture.graph.shape_rules import direct_shape_rules

    require_capture_support()
    # torch logs pages about failures that we go on to explain, and about its own internals.
    with _one_at_a_time, direct_shape_rules(), quiet():
        yield


def python_source(function: Any) -> Callable[..., Any] | None:
    """The Python function that `torch.jit.script` compiled."""
    return getattr(function, "_torchdynamo_inline", None)


def repeat_while(
    condition: Callable[..., Tensor],
    step: Callable[..., tuple[Tensor, ...]],
    state: tuple[Tensor, ...],
    constants: tuple[Tensor, ...],
) -> tuple[Tensor, ...]:
    """A loop that stays a loop in the graph. Both functions take the state, then the constants."""
    return torch_private.while_loop_op(condition, step, state, constants)
