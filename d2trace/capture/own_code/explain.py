"""Turns what stopped a trace into a list of places, each with its reason and the change to make."""

import ast
import traceback
from collections.abc import Sequence

from torch import nn

from d2trace.capture.own_code.findings import Obstacle
from d2trace.errors import TraceError
from d2trace.tracing.source import Place, own_place, syntax_of

_VARIES = "that differs from image to image"
# By an obstacle's kind: the reason, and the smallest change that helps.
_KINDS = {
    "numpy": (
        "it hands a tensor to NumPy, where a graph cannot follow",
        "Use torch's function of the same name, on the tensor.",
    ),
    "compiled": (
        "it calls compiled code that is not a standard torch operator",
        "Call the extension's pure-torch form, if the project has one.",
    ),
    "count": (
        f"Python needs a count here (for a loop, a list or an index) {_VARIES}",
        "Work on all rows at once, or go through them with `for`, `range`, `enumerate` or `zip`.",
    ),
    "loop": (
        f"this loop has a length {_VARIES}, and cannot be kept: {{}}",
        "Start each variable with a value of the kind that it keeps, and collect results in a "
        "list that starts as `[]`.",
    ),
    "container": (
        f"no graph has {{}}, for a list or dict with a length or a key {_VARIES}",
        "Make a tensor of it with torch.stack, torch.cat or torch.tensor, and go on with that.",
    ),
    "number": (
        f"Python needs a number here {_VARIES}",
        "Keep it in a tensor, and use torch's function for it.",
    ),
    "truth": (
        f"Python needs a truth value here {_VARIES}",
        "Select with a mask or torch.where. An `if` statement also works, in a function that is "
        "loaded from its source file and uses neither `locals` nor `eval`.",
    ),
    "branch": (
        "the sides of this branch on data cannot be joined: {}",
        "Let both sides run to their end, and leave tensors of one kind under the same names.",
    ),
    "operator": (
        f"torch needs the value of a size {_VARIES}, in {{}}",
        "Spell out the sizes in place of -1, or state what holds with torch._check.",
    ),
    "random": (
        "it draws random numbers whose amount or order differs from image to image",
        "Draw a fixed amount with torch.rand or torch.randn, before any branch, and slice it.",
    ),
    "symbol": (
        f"no graph has {{}} a number {_VARIES}",
        "Compare it with `==`, or keep it in a tensor and use torch's function.",
    ),
    "text": (
        f"it makes text of a value {_VARIES}, and goes on to use that text",
        "Compare the numbers themselves, as in `if (width, height) == (640, 480)`.",
    ),
    "data": (
        "it sets the `data` of a tensor that is no weight, or to one of another shape or type",
        "Keep the new tensor in a variable of its own, and go on with that.",
    ),
    "rank": (
        "`squeeze` drops one more axis where there is exactly one row",
        "Name an axis that is always 1, as in `squeeze(1)`, or use `flatten()`.",
    ),
    "caught": (
        "{} may raise on some images, and the model catches that, which a graph cannot",
        "Test for the case with an `if`, and return the fallback from there.",
    ),
    "unknown": ("{}", ""),
}
_COMPILED = ("data pointer", "data_ptr", "no fake impl", "is not allocated")


def refusal(model: nn.Module, obstacles: Sequence[Obstacle], error: Exception | None) -> TraceError:
    """`error` ended the trace. After an obstacle, it may only be due to the guess made there."""
    found = list(obstacles)
    if error is not None and ((last := _from_error(error)).kind != "unknown" or not found):
        found.append(last)
    by_line = {one.place and (one.place.file, one.place.line): one for one in found[::-1]}
    found = [one for one in found if any(one is first for first in by_line.values())]
    paths = {id(module): name for name, module in model.named_modules()}
    lines = [f"{len(found)} places stand in the way"] if len(found) > 1 else []
    for obstacle in found:
        inside = [paths[id(owner)] for owner in obstacle.owners if id(owner) in paths]
        where = f"model.{inside[-1]}" if inside and inside[-1] else "the model"
        reason, change = _KINDS[obstacle.kind]
        lines.append(f"cannot trace {where}: {reason.format(obstacle.detail)}")
        lines += [str(obstacle.place)] if obstacle.place else []
        lines += [f"  {change}"] if change else []
    if error is not None and obstacles:
        lines.append("  The trace ended early, so there may be more.")
    if places := [one.place for one in found if one.place]:
        lines.append("  To leave the source as it is, make the change in a file for --import:")
        lines += dict.fromkeys(map(_override_for, places))
    if error is not None:
        lines.append("  --traceback shows torch's own report.")
    return TraceError("\n".join(lines))


def _from_error(error: Exception) -> Obstacle:
    text = f"{type(error).__name__}: {str(error).strip()}"
    kind = "compiled" if any(sign in text for sign in _COMPILED) else "unknown"
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners = tuple(frame.f_locals.get("self") for frame in frames)
    return Obstacle(kind, own_place(error), text.splitlines()[0], owners)


def _function_at(place: Place) -> tuple[str, list[str]]:
    """Its name and arguments. From the source, as a side or a round runs as a function of ours."""
    for outer in syntax_of(place.file).body:
        for one in outer.body if isinstance(outer, ast.ClassDef) else [outer]:
            is_around = one.lineno <= place.line <= (one.end_lineno or 0)
            if is_around and isinstance(one, ast.FunctionDef):
                names = [str(getattr(node, "name", "")) for node in dict.fromkeys([outer, one])]
                return ".".join(names), [arg.arg for arg in (*one.args.posonlyargs, *one.args.args)]
    code = place.frame.f_code
    name = getattr(code, "co_qualname", code.co_name).partition(".<locals>")[0]
    return name, list(code.co_varnames[: code.co_argcount])


def _override_for(place: Place) -> str:
    frame, (name, arguments) = place.frame, _function_at(place)
    owner = frame.f_globals.get(name.partition(".")[0])
    if name.endswith(".forward") and hasattr(owner, "backward"):  # an autograd.Function
        name = name.removesuffix("forward") + "apply"
        arguments = arguments if arguments[:1] != ["ctx"] else arguments[1:]
    return (
        f"    def stand_in({', '.join(arguments)}): ...\n"
        f'    d2trace.register_rewrite("{frame.f_globals["__name__"]}:{name}", stand_in)'
    )
