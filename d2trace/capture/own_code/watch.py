"""Which sides of its branches a model takes, seen from outside: its code runs as it is."""

import dis
import inspect
import linecache
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from d2trace.manifest import Side
from d2trace.tracing.state import tensors_in

_Offsets = dict[int, tuple[frozenset[int], frozenset[int]]]


def short_path(file: str, module_name: str) -> str:
    """As the manifest names a source file: from its top package on."""
    path = PurePath(file)
    depth = module_name.count(".") + 1 + (path.stem == "__init__")
    return "/".join(path.relative_to(path.anchor).parts[-depth:])


def span_of(first: Any, last: Any = None) -> list[int]:
    """Where a node of a syntax tree starts, and where it or `last` ends."""
    return [
        first.lineno,
        first.col_offset,
        (last or first).end_lineno,
        (last or first).end_col_offset,
    ]


def variable_name(frame: FrameType, name: str) -> str:
    return f"{getattr(frame.f_code, 'co_qualname', frame.f_code.co_name)}:{name}"


@contextmanager
def sides_taken(branches: Sequence[dict[str, Any]]) -> Iterator[set[Side]]:
    """`branches` are the manifest's. Watches this thread.

    A side that must be taken counts only while the variables of its `rows_in` have rows. The sides
    of a loop are no round, and as many as its `rounds`.
    """
    taken: set[Side] = set()
    if not branches:
        yield taken
        return
    outer, known = sys.gettrace(), dict[CodeType, _Offsets]()
    generators: dict[FrameType, Any] = {}

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        if (watched := known.get(frame.f_code)) is None:
            watched = known[frame.f_code] = _offsets(frame.f_code, branches)
        if not watched:
            return outer and outer(frame, event, argument)  # a debugger, or coverage
        if frame in generators:  # it goes on where it was
            return generators[frame]
        frame.f_trace_opcodes, testing = True, set[int]()
        rounds, before = dict[int, int](), -1

        def count_round(number: int, heads: frozenset[int], starts: frozenset[int]) -> None:
            if frame.f_lasti in heads:
                if before not in heads and before < frame.f_lasti:  # not from the round before
                    rounds[number] = 0
            elif before in heads:
                rounds[number] = rounds.get(number, 0) + (frame.f_lasti in starts)
                if rounds[number] in (0, branches[number]["rounds"]):
                    taken.add((number, rounds[number] > 0))

        def on_step(frame: FrameType, event: str, _argument: Any) -> Any:
            nonlocal before
            for number, (test, body) in watched.items():
                if "rounds" in branches[number]:
                    count_round(number, test, body)
                elif event == "exception":
                    testing.discard(number)
                elif event != "return" and frame.f_lasti in test:
                    testing.add(number)
                elif number in testing:
                    testing.remove(number)
                    outcome, branch = event != "return" and frame.f_lasti in body, branches[number]
                    is_required = branch.get("must_take") == str(outcome).lower()
                    if not is_required or _have_rows(frame, branch.get("rows_in", ())):
                        taken.add((number, outcome))
            before = frame.f_lasti
            return on_step

        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            generators[frame] = on_step
        return on_step

    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless asked beforehand
    sys.settrace(on_call)
    try:
        yield taken
    finally:
        sys.settrace(outer)


def _have_rows(frame: FrameType | None, names: Sequence[str]) -> bool:
    while frame is not None and names:
        for name, value in frame.f_locals.items():
            tensors = tensors_in(value) if variable_name(frame, name) in names else ()
            if {tensor.shape[:1] == (0,) for tensor in tensors} == {True}:
                return False
        frame = frame.f_back
    return True


def _offsets(code: CodeType, branches: Sequence[dict[str, Any]]) -> _Offsets:
    """For each branch in `code`: the instructions of its test, and those of its first side."""
    found: _Offsets = {}
    for number, branch in enumerate(branches):
        if not PurePath(code.co_filename).as_posix().endswith(branch["file"]):
            continue
        if linecache.getline(code.co_filename, branch["line"]).strip() == branch["code"]:
            test, body = (_within(code, branch[part]) for part in ("test", "body"))
            if "rounds" in branch:
                found |= {number: offsets} if (offsets := _loop_offsets(code, body))[0] else {}
            elif test and body and not test & body:
                # The jump that ends a test may be placed at the whole statement.
                first = min(test)
                last = min(offset for offset in (*body, 2**31) if offset > min(test))
                found[number] = test | frozenset(range(first, last if last < 2**31 else 0)), body
    return found


def _loop_offsets(code: CodeType, target: frozenset[int]) -> tuple[frozenset[int], frozenset[int]]:
    """The instructions that ask for a loop's next item, and those that follow if there is one."""
    heads, starts, steps = set(), set(), list(dis.get_instructions(code))
    for before, step, after in zip(steps, steps[1:], steps[2:]):
        if step.opname == "FOR_ITER" and after.offset in target:
            heads |= {step.offset, *[before.offset] * (before.opname == "EXTENDED_ARG")}
            starts.add(after.offset)
    return frozenset(heads), frozenset(starts)


def _within(code: CodeType, span: list[int]) -> frozenset[int]:
    """`span` is a line and column, and another."""
    if not hasattr(code, "co_positions"):  # Python 3.10 knows only lines
        ranges = [(a, b) for a, b, line in code.co_lines() if span[0] <= (line or 0) <= span[2]]
        return frozenset(offset for start, end in ranges for offset in range(start, end))
    places: Any = enumerate(code.co_positions())
    return frozenset(
        2 * index
        for index, (line, last_line, column, last_column) in places
        if column is not None
        and span[:2] <= [line, column]
        and [last_line, last_column] <= span[2:]
    )
