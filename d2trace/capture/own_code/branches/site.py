"""What converted code calls at each `if`, `assert`, `and` and the like."""

import ast
import linecache
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.markers import branches_of
from d2trace.capture.graph.shapes import content_symbols
from d2trace.capture.own_code import hooks, numbers
from d2trace.capture.own_code.branches.blocks import Blocks, run_side
from d2trace.capture.own_code.branches.fork import (
    LOST,
    STATE,
    Fork,
    Joined,
    Side,
    fact_of,
    sizes_of,
)
from d2trace.capture.own_code.branches.heap import Heap
from d2trace.capture.own_code.branches.plan import Visit
from d2trace.capture.own_code.branches.reach import cells_of, roots_of
from d2trace.capture.own_code.branches.rows import rows_elsewhere, side_without_rows
from d2trace.capture.own_code.branches.splitting import split_for, statements_around
from d2trace.capture.own_code.findings import Findings, TraceAgain, findings_now
from d2trace.capture.own_code.recompiling import Compiler
from d2trace.capture.own_code.watch import short_path, span_of
from d2trace.tracing.probes import assert_fx_safe
from d2trace.tracing.source import Place
from d2trace.tracing.torch_private import pytree

_MOST_FORKS_TO_END = 64  # each traces the code after it twice


class Site:
    obstacle = "branch"  # the kind, where it cannot be kept

    def __init__(
        self,
        compiler: Compiler,
        module_name: str,
        test: Any,
        body: list[Any],
        blocks: Blocks | None,
    ) -> None:
        self.compiler, self.blocks, self.line = compiler, blocks, test.lineno
        self.file = short_path(compiler.file, module_name)
        self.span = span_of(test)
        self.spans = {"test": self.span, "body": span_of(body[0], body[-1]) if body else None}
        self.key = compiler.file, *self.span, bool(body)  # in the plan
        if blocks is not None:
            blocks.key = self.key

    def check(self, value: Any) -> bool:
        """An `assert`: the graph checks it when it runs."""
        if isinstance(test := _truth(value), bool):
            return test
        _findings().may_raise("this assertion", AssertionError)
        assert_fx_safe(test, self._code())
        return True

    def test(self, value: Any) -> Any:
        """An `if`: True, False, or what to hand to `fork`."""
        test, frame = self._test(value), sys._getframe(1)
        if (findings := findings_now()) is None:
            return test
        assert self.blocks is not None
        raises = None if isinstance(test, bool) else self.blocks.raises
        is_caught = (
            raises is not None and findings.handlers and findings.catches(*self._raised(frame))
        )
        if raises is None or is_caught:
            test = self._planned(test, frame)
        if isinstance(test, bool):
            return test
        if raises is not None:
            if is_caught:
                visit = self._visit(test, frame)
                if findings.plan.split(visit, statements_around(frame)) and not findings.obstacles:
                    raise TraceAgain
                findings.add("caught", "this `raise`")
            assert_fx_safe(hooks.negate(test) if raises else test, self._code())
            self._entry().setdefault("handling", "checked")
            return not raises
        if self.blocks.problem:
            findings.start_over(self._visit(test, frame), self.blocks.problem)
            return True
        return test

    def _planned(self, test: Any, frame: FrameType, handling: str = "conditional") -> Any:
        """The outcome to go on with, where the plan has no ordinary fork for this branch."""
        if (findings := findings_now()) is None:
            return test
        if self.key in findings.plan.dropped:
            return test if isinstance(test, bool) else self._one_side(test, frame)
        if (split := split_for(findings, self.key)) is None:
            return test
        if (outcome := split.outcome(test)) is not None:
            return outcome
        visit = replace(self._visit(test, frame), blocks=None, outward=tuple(split.outward))
        rare = getattr(self.blocks, "raises", None)
        first = not (visit.empty_side if rare is None else rare)
        split.fork(test, first, visit, partial(self._conclude, visit, handling, first))
        return first

    def _test(self, value: Any) -> Any:
        test, findings = _truth(value), findings_now()
        if findings and not isinstance(test, bool):
            findings.met.add(self.key)
            findings.plan.met.setdefault(self.key, Place(sys._getframe(2), self.line))
        forced = findings.plan.forced if findings and self.spans["body"] else {}
        if (outcome := forced.get((self.file, *self.span))) is None:
            return test
        if isinstance(test, bool):
            return outcome
        # Both sides stay in the graph, and neither may count on the test.
        return _as_tensor(test).long() >= (0 if outcome else 2)

    def _raised(self, frame: FrameType) -> list[type[BaseException]]:
        """The class that the side raises, or else every class that a handler names."""
        assert self.blocks is not None
        if isinstance(self.blocks.raised, (ast.Name, ast.Attribute)):
            with suppress(NameError, AttributeError):
                kind = eval(ast.unparse(self.blocks.raised), frame.f_globals, frame.f_locals)
                if isinstance(kind, type):
                    return [kind]
        return pytree.tree_leaves([caught() for caught in _findings().handlers])

    def goes_to_end(self) -> bool:
        return self.key in (plan := _findings().plan).to_end and self.key not in plan.joined

    def fork(self, test: Any, shared: Any) -> dict[str, Any]:
        """`shared` is a function that names the variables which other functions see too."""
        frame, findings = sys._getframe(1), _findings()
        cells = cells_of(shared)
        assert self.blocks is not None
        blocks = self.blocks.to_end if self.goes_to_end() else self.blocks
        assert blocks is not None
        findings.forks_to_end += self.goes_to_end()
        if findings.forks_to_end > _MOST_FORKS_TO_END:
            findings.add("branch", "with the branches before it, it makes too many paths")
            return self._run_side(test, blocks, frame, cells, True)
        side = partial(self._run_side, test, blocks, frame, cells)
        findings.forking[frame] = blocks, cells
        try:
            joined = self._fork(
                test, partial(side, True), partial(side, False), frame, (*cells.values(),)
            )
        finally:
            del findings.forking[frame]
        # Such a variable is left unset, which does no harm unless the model goes on to read it.
        for name, reason in joined.unjoined.items():
            findings.unset += [(name, self._visit(test, frame), reason)] if reason else []
        return joined.values

    def _run_side(
        self, test: Any, blocks: Blocks, frame: FrameType, cells: Any, outcome: bool
    ) -> Any:
        findings, branches = _findings(), branches_of(sizes_of(test))
        before = len(branches)
        left = run_side(self.compiler, blocks, outcome, frame, cells)
        if len(branches) > before and blocks.written[outcome] and not self.goes_to_end():
            findings.several_cases.add((self, outcome))
        lost = {name for name, visit, _ in findings.unset if visit.site.compiler is self.compiler}
        return {**dict.fromkeys(lost.intersection(blocks.results), LOST), **left}

    def _visit(self, test: Any, frame: FrameType) -> Visit:
        """The empty side is a single case, no rows, which eager runs can stand for."""
        side = side_without_rows(sizes_of(test), fact_of(test))
        side = None if (self, side) in _findings().several_cases else side
        blocks, outward = self.blocks, [*statements_around(frame)]
        if blocks is not None and (blocks.to_end or blocks).returns:  # they take in the function
            del outward[:1]
        rows_in = () if side is None else rows_elsewhere(sizes_of(test), fact_of(test), frame)
        on_sizes = isinstance(test, torch.SymBool) and not content_symbols(test)
        place = Place(frame, self.line)
        return Visit(self, place, side, frozenset(rows_in), blocks, (*outward,), on_sizes)

    def choose(
        self,
        value: Any,
        then: Callable[[], Any],
        otherwise: Callable[[], Any],
        frame: FrameType | None = None,
    ) -> Any:
        """`a if value else b`."""
        frame = frame or sys._getframe(1)
        if isinstance(test := self._planned(self._test(value), frame), bool):
            return then() if test else otherwise()
        sides = (lambda: {"": then()}), (lambda: {"": otherwise()})
        return self._fork(test, *sides, frame, (then, otherwise)).values[""]

    def connect(self, value: Any, second: Callable[[], Any], is_and: bool, is_test: bool) -> Any:
        """`value and second()`, or `value or second()`."""
        frame, word = sys._getframe(1), "and" if is_and else "or"
        if isinstance(test := self._planned(self._test(value), frame, word), bool):
            if test == is_and:
                return second()
            return test if is_test or isinstance(value, torch.SymBool) else value
        seen = []

        def evaluated() -> dict[str, Any]:
            seen.append(_truth(second()) if is_test else second())
            return {"": _as_tensor(seen[0]) if is_test else seen[0]}

        def skipped() -> dict[str, Any]:
            if is_test:
                return {"": _as_tensor(not is_and)}
            return {"": not is_and if isinstance(value, torch.SymBool) else value}

        outer = set(sizes_of(test).var_to_range)
        sides = (evaluated, skipped) if is_and else (skipped, evaluated)
        result = self._fork(test, *sides, frame, (second,), word).values[""]
        if not (is_test or isinstance(value, torch.SymBool)):
            return result
        # Where it can be said in sizes, say it so: the sides then know it, and the above is unused.
        if isinstance(seen[0], bool):
            return test if seen[0] == is_and else seen[0]
        in_sizes = isinstance(test, torch.SymBool) and isinstance(seen[0], torch.SymBool)
        if in_sizes and fact_of(seen[0]).free_symbols <= outer:
            return test & seen[0] if is_and else test | seen[0]
        return result

    def _fork(
        self,
        test: Any,
        then: Side,
        otherwise: Side,
        frame: FrameType,
        closures: tuple[Any, ...],
        handling: str = "conditional",
    ) -> Joined:
        findings, heap = _findings(), Heap([*roots_of(frame), *closures])

        def visit() -> Visit:
            found = self._visit(test, frame)
            return found if handling == "conditional" else replace(found, empty_side=None)

        try:
            with closing(Fork(test, heap, findings, visit())) as fork:
                fork.next_side(then())
                joined = fork.join(otherwise())
        except Exception as error:
            findings.raised_on_a_side(error, replace(visit(), outward=(*statements_around(frame),)))
            raise
        self._conclude(visit(), handling, True, joined)
        return joined

    def _conclude(self, visit: Visit, handling: str, first: bool, joined: Joined) -> None:
        """`first` is the outcome on the fork's first side."""
        findings, joiner = _findings(), joined.joiner
        if reason := joined.unjoined.pop(STATE, None) or joined.unjoined.pop("", None):
            findings.start_over(visit, f"it leaves {reason}")
            joined.values = {**joined.first, **joined.values}
        findings.made_up |= joiner.made_up
        # Python can tell such a side from one that has tensors with no rows.
        differs = joiner.stood_in or bool(joiner.made_up & findings.plan.fields_asked_for)
        if differs and (visit.empty_side is None or visit.rows_in):
            findings.plan.joinable.add(self.key)
            if findings.plan.widen(visit):
                raise TraceAgain
        if differs and visit.empty_side is None:
            findings.add(
                "branch", "it leaves a tensor on one side, and none on the other", visit.place
            )
        filled_in = None if joiner.filled_in is None else joiner.filled_in == first
        self._report(handling, visit, visit.empty_side if differs else filled_in, differs)

    def _one_side(self, test: Any, frame: FrameType) -> bool:
        """The side with rows serves for both. Verification must make eager take the other."""
        visit = self._visit(test, frame)
        if visit.empty_side is None and not _findings().obstacles:
            _findings().add("branch", "it does not always test for no rows", visit.place)
        self._report("empty side dropped", visit, visit.empty_side, True)
        return visit.empty_side is False

    def _code(self) -> str:
        return linecache.getline(self.compiler.file, self.line).strip()

    def _entry(self) -> dict[str, Any]:
        entry = {"file": self.file, "line": self.line, "code": self._code(), **self.spans}
        return _findings().branches.setdefault(self, entry)

    def _report(self, handling: str, visit: Visit, must_take: bool | None, with_rows: bool) -> None:
        """Eager must take the side `must_take`; if `with_rows`, while there are rows elsewhere."""
        if not self.spans["body"]:
            return
        entry = self._entry()
        entry["handling"] = handling
        if visit.on_sizes:
            entry["on_sizes"] = True
        if handling in ("and", "or"):
            return
        if visit.empty_side is not None:
            entry["empty_side"] = str(visit.empty_side).lower()
        if must_take is not None:
            entry["must_take"] = str(must_take).lower()
        if must_take is not None and with_rows:
            entry["rows_in"] = sorted(
                visit.rows_in.intersection(entry.get("rows_in", visit.rows_in))
            )


def _findings() -> Findings:
    findings = findings_now()
    assert findings is not None
    return findings


def _truth(value: Any) -> Any:
    return numbers.truth(value) if findings_now() else bool(value)


def _as_tensor(test: Any) -> Tensor:
    return test if isinstance(test, Tensor) else torch.full((), test, dtype=torch.bool)
