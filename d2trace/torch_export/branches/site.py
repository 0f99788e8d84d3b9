"""What converted code calls at each `if`, `assert`, `and` and the like."""

import ast
import linecache
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from d2trace.torch_export import hooks, numbers
from d2trace.torch_export.branches.blocks import Blocks, run_side
from d2trace.torch_export.branches.facts import side_without_rows
from d2trace.torch_export.branches.fork import LOST, STATE, Joined, Side, fact_of, fork, sizes_of
from d2trace.torch_export.branches.markers import branches_of
from d2trace.torch_export.branches.reach import roots_of
from d2trace.torch_export.branches.rows import rows_elsewhere
from d2trace.torch_export.findings import Findings, TraceAgain, Visit, findings_now
from d2trace.tracing.probes import assert_fx_safe
from d2trace.tracing.recompiling import Compiler
from d2trace.tracing.source import Place
from d2trace.tracing.watch import short_path, span_of

_MOST_FORKS_TO_END = 64  # each traces the code after it twice


class Site:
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
        self.spans = {"test": span_of(test), "body": span_of(body[0], body[-1]) if body else None}
        self.key = blocks or self  # in the plan

    def check(self, value: Any) -> bool:
        """An `assert`: the graph checks it when it runs."""
        if isinstance(test := _truth(value), bool):
            return test
        _findings().may_raise("this assertion", AssertionError)
        assert_fx_safe(test, self._code())
        return True

    def test(self, value: Any) -> Any:
        """An `if`: True, False, or what to hand to `fork`."""
        if isinstance(test := self._test(value), bool):
            return test
        frame, findings = sys._getframe(1), _findings()
        assert self.blocks is not None
        if (raises := self.blocks.raises) is not None:
            if findings.handlers and findings.catches(*self._raised(frame)):
                findings.add("caught", "this `raise`")
            assert_fx_safe(hooks.negate(test) if raises else test, self._code())
            self._report("checked", test, frame)
            return not raises
        if self.blocks.problem and self.key not in findings.plan.dropped:
            findings.cannot_join(self._visit(test, frame), self.blocks.problem)
        if self.blocks.problem or self.key in findings.plan.dropped:
            return self._one_side(test, frame)
        return test

    def _test(self, value: Any) -> Any:
        test, findings = _truth(value), findings_now()
        forced = findings.plan.forced if findings and self.spans["body"] else {}
        if (outcome := forced.get((self.file, *self.spans["test"]))) is None:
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
        return tree_leaves([caught() for caught in _findings().handlers])

    def goes_to_end(self) -> bool:
        return self.blocks in _findings().plan.to_end

    def fork(self, test: Any, shared: Any) -> dict[str, Any]:
        """`shared` is a function that names the variables which other functions see too."""
        frame, findings = sys._getframe(1), _findings()
        cells = dict(zip(shared.__code__.co_freevars, shared.__closure__ or ()))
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
        return Visit(self, Place(frame, self.line), side)

    def choose(self, value: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """`a if value else b`."""
        test, frame = self._test(value), sys._getframe(1)
        if not isinstance(test, bool) and self.key in _findings().plan.dropped:
            test = self._one_side(test, frame)
        if isinstance(test, bool):
            return then() if test else otherwise()
        sides = (lambda: {"": then()}), (lambda: {"": otherwise()})
        return self._fork(test, *sides, frame, (then, otherwise)).values[""]

    def connect(self, value: Any, second: Callable[[], Any], is_and: bool, is_test: bool) -> Any:
        """`value and second()`, or `value or second()`."""
        if isinstance(test := self._test(value), bool):
            return second() if test == is_and else value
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
        result = self._fork(test, *sides, sys._getframe(1), (second,), listed=False).values[""]
        if self.spans["body"]:
            self._entry()["handling"] = "and" if is_and else "or"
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
        closures: tuple[Any, ...] = (),
        listed: bool = True,
    ) -> Joined:
        findings = _findings()

        def visit() -> Visit:
            return (
                self._visit(test, frame) if listed else Visit(self, Place(frame, self.line), None)
            )

        try:
            with findings.noise.on_one_side():
                roots = [*roots_of(frame), *closures]
                joined = fork(test, (then, otherwise), roots, findings, visit())
        except Exception as error:
            if findings.catches(type(error)):
                if findings.unexplained(error) is None and not findings.obstacles:
                    raise TraceAgain from None
                findings.add("caught", "one side of this branch", visit().place)
            raise
        if reason := joined.unjoined.pop(STATE, None) or joined.unjoined.pop("", None):
            findings.start_over(visit(), f"it leaves {reason}")
            joined.values = {**joined.first, **joined.values}
        joiner = joined.joiner
        findings.made_up |= joiner.made_up
        # Python can tell such a side from one that has tensors with no rows.
        differs = joiner.stood_in or bool(joiner.made_up & findings.plan.fields_asked_for)
        if differs and findings.plan.go_to_end(visit()):
            raise TraceAgain
        must_take = visit().empty_side if differs else joiner.filled_in
        if differs and must_take is None:
            findings.add(
                "branch", "it leaves a tensor on one side, and none on the other", visit().place
            )
        if listed:
            self._report("conditional", test, frame, must_take, differs)
        return joined

    def _one_side(self, test: Any, frame: FrameType) -> bool:
        """The side with rows serves for both. Verification must make eager take the other."""
        visit = self._visit(test, frame)
        if visit.empty_side is None and not _findings().obstacles:
            _findings().add("branch", "it does not always test for no rows", visit.place)
        self._report("empty side dropped", test, frame, visit.empty_side, True)
        return visit.empty_side is False

    def _code(self) -> str:
        return linecache.getline(self.compiler.file, self.line).strip()

    def _entry(self) -> dict[str, Any]:
        entry = {"file": self.file, "line": self.line, "code": self._code(), **self.spans}
        return _findings().branches.setdefault(self, entry)

    def _report(
        self,
        handling: str,
        test: Any,
        frame: FrameType,
        must_take: bool | None = None,
        with_rows_elsewhere: bool = False,
    ) -> None:
        entry = self._entry()
        entry["handling"] = handling
        if (empty_side := side_without_rows(sizes_of(test), fact_of(test))) is not None:
            entry["empty_side"] = str(empty_side).lower()
        if must_take is not None:
            entry["must_take"] = str(must_take).lower()
        if must_take is not None and with_rows_elsewhere:
            names = rows_elsewhere(sizes_of(test), fact_of(test), frame)
            entry["rows_in"] = sorted(names.intersection(entry.get("rows_in", names)))


def _findings() -> Findings:
    findings = findings_now()
    assert findings is not None
    return findings


def _truth(value: Any) -> Any:
    return numbers.truth(value) if findings_now() else bool(value)


def _as_tensor(test: Any) -> Tensor:
    return test if isinstance(test, Tensor) else torch.full((), test, dtype=torch.bool)
