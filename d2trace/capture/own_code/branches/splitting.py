"""Keeps both sides of a branch whose effect reaches beyond its own function or `try`.

Such a branch splits a statement further out. The first side runs on from the test to the end of
that statement's function. For the second, the statement runs again, and takes the other way at
the test. The usual side comes first, so only the rare one computes anything twice.
"""

import ast
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from types import FrameType
from typing import Any

from torch import Tensor

from d2trace.capture.graph.shapes import version_of
from d2trace.capture.own_code import hooks
from d2trace.capture.own_code.branches.blocks import Blocks, run_side
from d2trace.capture.own_code.branches.fork import Fork, Joined
from d2trace.capture.own_code.branches.heap import Heap
from d2trace.capture.own_code.branches.plan import Statement, Visit
from d2trace.capture.own_code.branches.reach import cells_of, model_frames, roots_of
from d2trace.capture.own_code.findings import Findings, TraceAgain, findings_now
from d2trace.capture.own_code.recompiling import Compiler
from d2trace.tracing.probes import assert_fx_safe
from d2trace.tracing.source import syntax_of

_MOST_OPEN, _MOST_PATHS = 6, 32


def statements_around(frame: FrameType) -> Iterator[Statement]:
    """For each converted function on the stack, the statement of its body that is running."""
    findings, functions = findings_now(), set()
    modules = findings.converted if findings else ()
    for one in model_frames(frame):
        if one.f_globals.get("__name__") not in modules:
            continue
        file, line = one.f_code.co_filename, one.f_lineno
        around = [
            (node, statement)
            for node in _functions_in(syntax_of(file))
            for statement in node.body
            if statement.lineno <= line <= (statement.end_lineno or 0)
        ]
        if around and findings and any(loop.is_in(file, around[-1][1]) for loop in findings.loops):
            return  # a branch cannot outlast the round that it is in
        if around and around[-1][0] not in functions:  # a side runs in a frame of its own
            functions.add(around[-1][0])
            yield file, around[-1][1].lineno


@lru_cache(maxsize=64)
def _functions_in(tree: ast.Module) -> list[ast.FunctionDef]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


class SplitSite:
    """What converted code calls in place of a statement that is split, and all after it."""

    def __init__(self, compiler: Compiler, statement: Statement, blocks: Blocks) -> None:
        self.compiler, self.statement, self.blocks = compiler, statement, blocks

    def is_traced(self) -> bool:
        return findings_now() is not None

    def run(self, shared: Any) -> Any:
        frame, findings, cells = sys._getframe(1), findings_now(), cells_of(shared)
        assert findings is not None
        rest = partial(run_side, self.compiler, self.blocks, False, frame, cells)
        split = Split(self.statement, rest, Heap([*roots_of(frame), *cells.values()]), findings)
        split.outward = [*statements_around(frame)][1:]
        findings.forking[frame] = self.blocks, cells
        findings.splits.append(split)
        try:
            return split.explore({})[""]
        finally:
            del findings.forking[frame], findings.splits[-1]


@dataclass(frozen=True)
class _Pending:
    fork: Fork
    second: dict[int, bool]  # the outcomes on the way to its other side
    conclude: Callable[[Joined], None]


class Split:
    """One time that the trace runs such a statement."""

    def __init__(
        self, statement: Statement, rest: Callable[[], Any], heap: Heap, findings: Findings
    ) -> None:
        self.statement, self.rest, self.heap, self.findings = statement, rest, heap, findings
        self.outward: list[Statement] = []
        self.loops_before = len(findings.loops)
        self.older = [one for one in heap.reached.values() if isinstance(one, Tensor)]
        written = findings.plan.written[statement]
        self.saved = {n: one.clone() for n, one in enumerate(self.older) if n in written}
        self.forks_before, self.own, self.paths = len(findings.open_forks), list[Fork](), 0

    def explore(self, outcomes: dict[int, bool]) -> dict[str, Any]:
        """Runs the statement with the `outcomes` of its first tests, and each way on from there."""
        self.outcomes, self.count, self.paths = dict(outcomes), 0, self.paths + 1
        self.pending = pending = list[_Pending]()
        for number, before in self.saved.items() if outcomes else ():
            self.older[number].copy_(before)
        self.versions = list(map(version_of, self.older))
        try:
            left = self.rest()
            while pending and not self.findings.obstacles:
                last = pending[-1]
                last.fork.next_side(left)
                joined = last.fork.join(self.explore(last.second))
                last.conclude(joined)
                left, _ = joined.values, pending.pop()
            return left
        except Exception as error:
            if pending:
                self.findings.raised_on_a_side(error, pending[-1].fork.visit)
            raise
        finally:
            for one in pending[::-1]:
                one.fork.close()

    def outcome(self, test: Any) -> bool | None:
        """For each test of a site that splits this statement. None where it takes a `fork`."""
        self.count += 1
        if isinstance(test, bool):
            return test
        if (outcome := self.outcomes.get(self.count)) is not None:
            assert_fx_safe(
                test if outcome else hooks.negate(test), "a test has changed its outcome"
            )
        return outcome

    def fork(
        self, test: Any, first: bool, visit: Visit, conclude: Callable[[Joined], None]
    ) -> None:
        findings = self.findings
        if inner := [
            one for one in findings.open_forks[self.forks_before :] if one not in self.own
        ]:
            # They would end before this one does.
            if sum(findings.plan.split(one.visit, [self.statement]) for one in inner):
                raise TraceAgain
            return findings.add("branch", "it lies within another that cannot be", visit.place)
        written = {n for n, one in enumerate(self.older) if version_of(one) != self.versions[n]}
        if written - self.saved.keys():  # a second run would change them again
            findings.plan.written[self.statement] |= written
            raise TraceAgain
        if len(findings.open_forks) - self.forks_before >= _MOST_OPEN or self.paths > _MOST_PATHS:
            return findings.add("branch", "it makes too many paths", visit.place)
        fork = Fork(test if first else hooks.negate(test), self.heap, findings, visit)
        self.own.append(fork)
        self.pending.append(_Pending(fork, {**self.outcomes, self.count: not first}, conclude))
        self.outcomes[self.count] = first


def split_for(findings: Findings, key: Any) -> Split | None:
    """The outermost running statement that a site splits, or one whose fork is open within it."""
    statements = findings.plan.splits.get(key, ()) if findings.plan.is_wide(key) else ()
    for split in findings.splits:
        if split.statement in statements and split.loops_before == len(findings.loops):
            within = findings.open_forks[split.forks_before :]
            return next(s for s in findings.splits if s is split or set(s.own) & set(within))
    return None
