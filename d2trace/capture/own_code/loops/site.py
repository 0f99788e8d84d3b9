"""What converted code calls at each `for` and comprehension."""

import ast
import linecache
import sys
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

import sympy
import torch

from d2trace.capture.graph.shapes import fresh_size, size_tensor, upper_bound
from d2trace.capture.own_code.branches.blocks import ROUND, Round, own_nodes, run_side
from d2trace.capture.own_code.branches.heap import Heap
from d2trace.capture.own_code.branches.plan import Visit
from d2trace.capture.own_code.branches.reach import cells_of, roots_of
from d2trace.capture.own_code.findings import Findings, TraceAgain, findings_now
from d2trace.capture.own_code.loops.containers import OpenList
from d2trace.capture.own_code.loops.loop import Body, Loop
from d2trace.capture.own_code.loops.outlines import Unfit
from d2trace.capture.own_code.loops.rounds import (
    Rounds,
    fixed_length,
    has_open_length,
    of_fixed,
    rounds_of,
)
from d2trace.capture.own_code.recompiling import Compiler
from d2trace.capture.own_code.watch import short_path, span_of
from d2trace.tracing.source import Place
from d2trace.tracing.torch_private import statically_known_true
from d2trace.tracing.torch_private.shape_env import expression

_UNSET = "set in one round, and read in another or after the loop"


class LoopSite:
    """`node` is a `for` with its `Round`, or the generator of a comprehension."""

    obstacle = "loop"

    def __init__(
        self, compiler: Compiler, module_name: str, node: Any, one: Round | None = None
    ) -> None:
        self.compiler, self.round, self.line = compiler, one, node.iter.lineno
        self.file = short_path(compiler.file, module_name)
        self.last_line = [node.iter, *getattr(node, "ifs", ())][-1].end_lineno
        self.spans = {"test": span_of(node.iter), "body": span_of(node.target)}
        self.key = compiler.file, *self.spans["test"], "loop"
        self.names: set[str] = set()  # that the body reads
        if one is not None:
            self.last_line = node.end_lineno
            self.names = {n.id for n in own_nodes(node.body, ()) if isinstance(n, ast.Name)}

    def holds(self, place: Place) -> bool:
        """Whether a line is in the loop's own body."""
        return self.round is not None and self.spans_line_of(place)

    def spans_line_of(self, place: Place) -> bool:
        return place.file == self.compiler.file and self.line <= place.line <= self.last_line

    def _is_written_out(self, findings: Findings, items: Any) -> bool:
        if has_open_length(items):
            return False
        findings.written_out[self] = length = fixed_length(items)
        return not (length and findings.plan.kept.get(self.key))

    def items(self, items: Any) -> Any:
        """For Python to go through. None of them, if `run` is to follow."""
        if (findings := findings_now()) is None:
            return items
        if self._is_written_out(findings, items):
            return self._as_forced(findings, items)
        findings.rounds = [items]
        return ()

    def waits(self) -> bool:
        return (findings := findings_now()) is not None and findings.rounds is not None

    def run(self, shared: Any) -> dict[str, Any]:
        """`shared` is a function that names the variables which other functions see too."""
        frame, findings, cells = sys._getframe(1), findings_now(), cells_of(shared)
        assert findings is not None and self.round is not None
        (items,), findings.rounds, blocks = findings.rounds, None, self.round.blocks
        others = dict(frame.f_locals)
        variables = {name: others.pop(name) for name in blocks.results if name in others}
        named = Heap(value for name, value in others.items() if name in self.names)

        def body(item: Any) -> Any:
            loop, state = findings.loops[-1], {"item": item, "goes_on": True}
            loop.let_grow(one for one, contents in named.saved.values() if not contents)
            if blocks.problem:
                raise Unfit(blocks.problem)
            start, unset = len(findings.unset), self._unset(loop, blocks.results)
            findings.unset += unset
            given = {**others, **variables, ROUND: state}
            left = run_side(self.compiler, blocks, True, frame, cells, given)
            del findings.unset[start : start + len(unset)]
            variables.clear()
            variables.update(left)
            return state["goes_on"]

        findings.forking[frame] = blocks, cells
        try:
            roots = [*roots_of(frame), *cells.values()]
            loop = self._trace(findings, frame, items, variables, roots, body)
        finally:
            del findings.forking[frame]
        if loop is not None:
            findings.unset += self._unset(loop, self.round.read_later.intersection(blocks.results))
        return variables

    def collect(self, items: Any, plain: Callable[..., Any], adding: Callable[..., Any]) -> Any:
        """A comprehension. `plain(items)` is as written, and `adding(items, list)` appends."""
        if (findings := findings_now()) is None:
            return plain(items)
        if self._is_written_out(findings, items):
            return plain(self._as_forced(findings, items))
        frame, results = sys._getframe(1), OpenList()
        roots = [*roots_of(frame), adding, results]
        self._trace(findings, frame, items, {}, roots, lambda one: bool(adding([one], results)))
        return results

    def _unset(self, loop: Loop, names: Any) -> list[tuple[str, Visit, str]]:
        missing = (name for name in names if name not in loop.variables)
        return [(name, loop.visit, loop.lost.get(name, _UNSET)) for name in missing]

    def _trace(
        self,
        findings: Findings,
        frame: FrameType,
        items: Any,
        variables: dict[str, Any],
        roots: list[Any],
        body: Body,
    ) -> Loop | None:
        visit = Visit(self, Place(frame, self.line), None, frozenset(), None, ())
        is_fixed = not has_open_length(items)
        try:
            count = (rounds := of_fixed(items) if is_fixed else rounds_of(items)).count
            loop = Loop(self._forced(findings, rounds), variables, roots, findings, visit)
            loop.count_with(self.round.counters if self.round else ())
            loop.trace(
                body, sympy.Ge(expression(count), 1) if expression(count).free_symbols else None
            )
        except Unfit as reason:
            if is_fixed:
                findings.plan.kept[self.key] = False
                raise TraceAgain from None
            findings.add("loop", str(reason), visit.place)
            return None
        except Exception as error:
            if findings.catches(type(error)):
                findings.add("caught", "the body of this loop", visit.place)
            raise
        code = linecache.getline(self.compiler.file, self.line).strip()
        entry = {"file": self.file, "line": self.line, "code": code, **self.spans}
        entry |= {"handling": "loop", "rounds": 1, "last_line": self.last_line}
        entry = findings.branches.setdefault(self, entry)
        if not loop.always_breaks and not statically_known_true(count <= 1):
            entry["rounds"] = 2
        if not statically_known_true(count >= 1):
            entry["empty_side"] = "false"
        return loop

    def _as_forced(self, findings: Findings, items: Any) -> Any:
        outcome = findings.plan.forced.get((self.file, *self.spans["test"]))
        return items if outcome is None else [*items] * 2 * outcome

    def _forced(self, findings: Findings, rounds: Rounds) -> Rounds:
        """Verification may have the loop go through its items twice, or not at all."""
        if (outcome := findings.plan.forced.get((self.file, *self.spans["test"]))) is None:
            return rounds
        if not outcome:
            return replace(rounds, is_skipped=True)
        own, most = size_tensor(rounds.count, torch.int64), upper_bound(rounds.count)

        def item(index: Any) -> Any:
            place = size_tensor(index, torch.int64)
            return rounds.item(fresh_size(torch.where(place < own, place, place - own)))

        return replace(rounds, count=fresh_size(own * 2, 0, most and 2 * most), item=item)
