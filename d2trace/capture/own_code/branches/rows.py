"""Which of the model's variables may have rows although a test has found none."""

from types import FrameType
from typing import Any

import sympy

from d2trace.capture.graph.shapes import content_symbols, row_symbols
from d2trace.capture.own_code.branches.reach import model_frames
from d2trace.capture.own_code.ownership import is_own
from d2trace.capture.own_code.watch import variable_name
from d2trace.tracing.source import is_library
from d2trace.tracing.state import tensors_in


def rows_elsewhere(sizes: Any, fact: Any, frame: FrameType) -> set[str]:
    """Those whose rows were there before the rows that `fact` counts.

    A fallback would take its rows from them, so a run in which they are empty too shows nothing.
    """
    order = list(sizes.var_to_range)
    older = set(order[: min(map(order.index, fact.free_symbols & row_symbols(sizes)))])
    found = set()
    for one in model_frames(frame):
        package = one.f_globals.get("__name__", "").partition(".")[0]
        if is_library(package) or (package == "detectron2" and not is_own(one.f_globals)):
            continue
        for name, value in one.f_locals.items():
            counts = [content_symbols(t.shape[0]) for t in tensors_in(value) if t.ndim]
            if name.isidentifier() and any(counts) and older.issuperset(set().union(*counts)):
                found.add(variable_name(one, name))
    return found


def side_without_rows(sizes: Any, fact: Any) -> bool | None:
    """The outcome of a test that means "there are no rows", or None for any other test."""
    if fact is None or not fact.is_Relational:
        return None
    least = {symbol: sizes.var_to_range[symbol].lower for symbol in fact.free_symbols}
    counts, gap = [symbol for symbol in least if least[symbol] == 0], fact.lhs - fact.rhs
    if not row_symbols(sizes).issuperset(counts):  # a flag or a grade of 0 is no lack of rows
        return None
    if not counts or min(least.values()) < 0 or not gap.is_polynomial(*least):
        return None
    # If the gap moves one way as the sizes grow, what holds for one row holds for more.
    constant, terms = gap.expand().as_coeff_add()
    if len({bool(term.as_coeff_Mul()[0] > 0) for term in terms}) > 1:
        return None
    outcome = fact.subs(dict.fromkeys(counts, 0))
    if outcome.free_symbols or (constant and isinstance(fact, (sympy.Eq, sympy.Ne))):
        return None
    flips = all(fact.subs({**least, count: 1}) != outcome for count in counts)
    return bool(outcome) if flips else None
