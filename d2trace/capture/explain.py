"""Turns a failure inside torch.export into the place, the reason and the override to write."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from torch import nn

from d2trace.errors import D2TraceError, TraceError
from d2trace.tracing.source import own_place

_REASONS = {
    ("numpy()", "__array__"): "it hands a tensor to NumPy, where a graph cannot follow",
    ("data pointer", "data_ptr", "no fake impl", "Meta", "not allocated"): (
        "it calls compiled code that is not a standard torch operator"
    ),
    ("data-dependent", "GuardOnDataDependent", "specialize"): (
        "Python needs a size or a value here (for an if, a loop, int() or a list), and that "
        "differs from image to image"
    ),
}


@contextmanager
def explained(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except D2TraceError:
        raise
    except Exception as error:
        raise TraceError(_explain(model, error)) from error


def _explain(model: nn.Module, error: Exception) -> str:
    text = f"{type(error).__name__}: {error}"
    reason = next(
        (plain for signs, plain in _REASONS.items() if any(sign in text for sign in signs)),
        text.splitlines()[0],
    )
    frames = list(traceback.walk_tb(error.__traceback__))
    paths = {id(module): name for name, module in model.named_modules()}
    inside = [paths[key] for frame, _ in frames if (key := id(frame.f_locals.get("self"))) in paths]
    where = f"model.{inside[-1]}" if inside and inside[-1] else "the model"
    lines = [f"cannot trace {where}: {reason}"]

    if place := own_place(error):
        lines += [str(place), *_override_for(place.frame)]
    return "\n".join([*lines, "  --traceback shows torch's own report."])


def _override_for(frame: FrameType) -> list[str]:
    code = frame.f_code
    name = getattr(code, "co_qualname", code.co_name).partition(".<locals>")[0]
    arguments = inspect.getargs(code).args
    owner = frame.f_globals.get(name.partition(".")[0])
    if code.co_name == "forward" and hasattr(owner, "backward"):  # an autograd.Function
        name = name.removesuffix("forward") + "apply"
        arguments = arguments if arguments[:1] != ["ctx"] else arguments[1:]
    return [
        "  Write the same computation in tensor operations, in a file that you pass to --import:",
        f"    def stand_in({', '.join(arguments)}): ...",
        f'    d2trace.register_rewrite("{frame.f_globals["__name__"]}:{name}", stand_in)',
    ]
