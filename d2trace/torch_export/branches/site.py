"""What converted code calls at each `if`, `assert`, `and` and the like."""

import functools
import linecache
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from d2trace.torch_export import numbers
from d2trace.torch_export.branches.blocks import Blocks, Compiler
from d2trace.torch_export.branches.facts import side_without_rows
from d2trace.torch_export.branches.fork import Joined, Side, fact_of, fork, sizes_of
from d2trace.torch_export.branches.markers import branches_of
from d2trace.torch_export.findings import Findings, TraceAgain, findings_now
from d2trace.tracing.probes import assert_fx_safe
from d2trace.tracing.source import Place


class Site:
    def __init__(
        self,
        compiler: Compiler,
        module_name: str,
        test: Any,
        body: list[Any],
        blocks: Blocks | None,
    ) -> None:
        self.compiler, self.module_name, self.blocks = compiler, module_name, blocks
        self.line = test.lineno
        self.spans = {"test": _span(test, test), "body": _span(body[0], body[-1]) if body else None}

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return numbers.call(function, *args) if findings_now() else function(*args)

    def compare(self, one: Any, other: Any, is_equal: bool) -> Any:
        if findings_now() and (same := numbers.equal(one, other)) is not NotImplemented:
            return same if is_equal else self.negate(same)
        return one == other if is_equal else one != other

    def negate(self, value: Any) -> Any:
        test = _truth(value)
        if isinstance(test, bool):
            return not test
        return test.logical_not() if isinstance(test, Tensor) else torch.sym_not(test)

    def check(self, value: Any) -> bool:
        """An `assert`: the graph checks it when it runs."""
        if isinstance(test := _truth(value), bool):
            return test
        assert_fx_safe(test, self._code())
        return True

    def test(self, value: Any) -> Any:
        """An `if`: True, False, or what to hand to `fork`."""
        if isinstance(test := _truth(value), bool):
            return test
        assert self.blocks is not None
        if (raises := self.blocks.raises) is not None:
            self.check(self.negate(test) if raises else test)
            self._report("checked")
            return not raises
        if self.blocks.problem:
            self._give_up(test, self.blocks.problem, sys._getframe(1))
        if self.blocks.problem or self in _findings().one_sided:
            return self._one_side(test)
        return test

    def fork(self, test: Any) -> dict[str, Any]:
        frame, blocks = sys._getframe(1), self.blocks
        assert blocks is not None
        given = {n: v for n, v in frame.f_locals.items() if not n.startswith("_d2trace_")}
        sides = (functools.partial(self._run_side, test, o, frame, given) for o in (True, False))
        joined = self._fork(test, next(sides), next(sides), frame)
        # Such a variable is left unset, which does no harm unless the model goes on to read it.
        for name, reason in joined.unjoined.items():
            _findings().unset[name] = self, Place(frame, self.line), self._empty_side(test), reason
        return joined.values

    def _run_side(self, test: Any, outcome: bool, frame: FrameType, given: dict[str, Any]) -> Any:
        assert self.blocks is not None
        before = len(branches := branches_of(sizes_of(test)))
        left = self.compiler.run(self.blocks, outcome, frame, given)
        if len(branches) > before and self.blocks.written[outcome]:
            _findings().several_cases.add((self, outcome))
        return left

    def _empty_side(self, test: Any) -> bool | None:
        """The outcome that is a single case, no rows, which one eager run can stand for."""
        side = side_without_rows(sizes_of(test), fact_of(test))
        return None if (self, side) in _findings().several_cases else side

    def choose(self, value: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """`a if value else b`."""
        test = _truth(value)
        if not isinstance(test, bool) and self in _findings().one_sided:
            test = self._one_side(test)
        if isinstance(test, bool):
            return then() if test else otherwise()
        sides = (lambda: {"": then()}), (lambda: {"": otherwise()})
        return self._fork(test, *sides, sys._getframe(1)).values[""]

    def connect(self, value: Any, second: Callable[[], Any], is_and: bool, is_test: bool) -> Any:
        """`value and second()`, or `value or second()`."""
        if isinstance(test := _truth(value), bool):
            return second() if test == is_and else value
        seen = []

        def evaluated() -> dict[str, Any]:
            seen.append(_truth(second()) if is_test else second())
            return {"": seen[0]}

        def skipped() -> dict[str, Any]:
            is_bool = isinstance(value, torch.SymBool)
            return {"": not is_and if is_test or is_bool else value}

        outer = set(sizes_of(test).var_to_range)
        sides = (evaluated, skipped) if is_and else (skipped, evaluated)
        result = self._fork(test, *sides, sys._getframe(1), listed=False).values[""]
        # Where it can be said in sizes, say it so: the sides then know it, and the above is unused.
        if isinstance(seen[0], bool):
            return test if seen[0] == is_and else seen[0]
        in_sizes = isinstance(test, torch.SymBool) and isinstance(seen[0], torch.SymBool)
        if in_sizes and fact_of(seen[0]).free_symbols <= outer:
            return test & seen[0] if is_and else test | seen[0]
        return result

    def _fork(
        self, test: Any, then: Side, otherwise: Side, frame: FrameType, listed: bool = True
    ) -> Joined:
        named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
        place = Place(frame, self.line)
        with _findings().noise.on_one_side():
            joined = fork(test, then, otherwise, [*frame.f_locals.values(), *named], str(place))
        if reason := joined.unjoined.pop("", None):
            self._give_up(test if listed else None, f"it leaves {reason}", frame)
            if not _findings().obstacles:
                raise TraceAgain
            joined.values = {**joined.first, **joined.values}
        if listed:
            self._report("conditional", joined.filled_in)
        return joined

    def _give_up(self, test: Any, reason: str, frame: FrameType) -> None:
        empty_side = None if test is None else self._empty_side(test)
        _findings().cannot_join(self, Place(frame, self.line), empty_side, reason)

    def _one_side(self, test: Any) -> bool:
        """The side with rows serves for both. Verification must make eager take the other."""
        empty_side = self._empty_side(test)
        self._report("empty side dropped", empty_side)
        return empty_side is False

    def _code(self) -> str:
        return linecache.getline(self.compiler.file, self.line).strip()

    def _report(self, handling: str, must_take: bool | None = None) -> None:
        path = Path(self.compiler.file)
        depth = self.module_name.count(".") + 1 + (path.stem == "__init__")
        file = "/".join(path.relative_to(path.anchor).parts[-depth:])
        entry = {"file": file, "line": self.line, "code": self._code(), **self.spans}
        entry = _findings().branches.setdefault(self, entry)
        entry["handling"] = handling
        if must_take is not None:
            entry["must_take"] = str(must_take).lower()


def _findings() -> Findings:
    findings = findings_now()
    assert findings is not None
    return findings


def _truth(value: Any) -> Any:
    return numbers.truth(value) if findings_now() else bool(value)


def _span(first: Any, last: Any) -> list[int]:
    return [first.lineno, first.col_offset, last.end_lineno, last.end_col_offset]
