"""Which of the model's variables may have rows although a test has found none."""

from types import FrameType
from typing import Any

from d2trace.torch_export.branches.reach import model_frames
from d2trace.torch_export.shapes import content_symbols, row_symbols
from d2trace.tracing.source import is_library
from d2trace.tracing.watch import tensors_in, variable_name


def rows_elsewhere(sizes: Any, fact: Any, frame: FrameType) -> set[str]:
    """Those whose rows were there before the rows that `fact` counts.

    A fallback would take its rows from them, so a run in which they are empty too shows nothing.
    """
    order = list(sizes.var_to_range)
    older = set(order[: min(map(order.index, fact.free_symbols & row_symbols(sizes)))])
    found = set()
    for one in model_frames(frame):
        package = one.f_globals.get("__name__", "").partition(".")[0]
        if is_library(package) or package == "detectron2":
            continue
        for name, value in one.f_locals.items():
            counts = [content_symbols(t.shape[0]) for t in tensors_in(value) if t.ndim]
            if name.isidentifier() and any(counts) and older.issuperset(set().union(*counts)):
                found.add(variable_name(one, name))
    return found
