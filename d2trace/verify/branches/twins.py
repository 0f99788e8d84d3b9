"""Compares the sides of branches that no image reached, in twins of the model.

A twin is the model with a small change that leads it to such a side. It is exported as the model
was, and its file must agree with the twin in eager. The search only suggests changes. What counts
is that eager took the side, and that the file then agreed.
"""

import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import nn

from d2trace.capture.own_code.edits import limits_in
from d2trace.capture.working_copy import working_copy
from d2trace.errors import D2TraceError, VerificationError
from d2trace.manifest import Manifest, Side
from d2trace.settings import ExportSettings
from d2trace.verify.branches.account import (
    ONE_DETECTION,
    Seen,
    described,
    is_for_no_rows,
    refusal,
    required,
    test_of,
)
from d2trace.verify.branches.changes import Changer, Twin, threshold_names, thresholds_set

_HALVINGS = 14
_MOST_CASES = 6  # that one change is tried on
_SQUARES = range(64, 513, 32)  # one holds whole windows of up to 16 cells, at a stride of up to 32


class Subject(Protocol):
    """What twins need of the verifier. `eager` is the private copy that the reference runs."""

    eager: nn.Module

    def observe(self, case: Any, stand_ins: bool, square: int) -> Seen:
        """Raises if eager gives no result that could be compared. With `stand_ins`, the sides
        that the user's stand-ins take count too."""

    def compare(self, case: Any, square: int, folder: Path, manifest: Manifest) -> None:
        """Raises `VerificationError` unless the artifact gives what eager gives."""


class _Run(NamedTuple):
    twin: Twin
    case: Hashable
    seen: Seen


Changes = Callable[[Twin, Side], Iterable[Twin]]


class Twins:
    """`write(model, settings, folder)` exports a model just as `model` was exported."""

    def __init__(
        self,
        model: nn.Module,
        manifest: Manifest,
        settings: ExportSettings,
        write: Callable[[nn.Module, ExportSettings, Path], Manifest],
    ) -> None:
        self.model, self.settings, self.write = model, settings, write
        self.threshold = None if manifest.part else settings.score_threshold  # a part has it set
        self.branches, self.changer = manifest.branches, Changer(manifest.branches)
        self.proven: dict[Side, Twin] = {}
        self._seen: dict[tuple[Twin, Hashable], Seen | None] = {}
        self._exported = {Twin()}

    def prove(
        self, subject: Subject, wanted: set[Side], cases: dict[Any, Seen], say: Callable[..., None]
    ) -> dict[Side, str]:
        """How each of the `wanted` sides was reached. `cases` come with the quickest first."""
        self.subject, self.wanted, self.say = subject, wanted, say
        self.runs = [_Run(Twin(), case, seen) for case, seen in cases.items()]
        self.taken = {side for seen in cases.values() for side in seen.sides}
        with closing(self.changer):
            self._thin_out()
            self._search(self._starved)
            self._search(self._forced, together=True)
            for changes in (self._forced, self._lowered, self._other_thresholds, self._repeated):
                self._search(changes)
            for side in required(self.branches):
                self._refuse_a_fallback(side)
        failing = dict.fromkeys(filter(self._needs_a_round, self._left()), "the model fails there")
        return {**failing, **{side: str(twin) for side, twin in self.proven.items()}}

    def _needs_a_round(self, side: Side) -> bool:
        """Whether it is a loop with no round, after which eager has no result to differ from."""
        if side[0] < 0 or side[1] or self.branches[side[0]]["handling"] != "loop":
            return False
        tries = [seen for (twin, _), seen in self._seen.items() if side in twin.forced]
        return None in tries and not any(seen and side in seen.sides for seen in tries)

    def _thin_out(self) -> None:
        """Raises each threshold, by halving, until one detection is left.

        That passes under the model's limits. To force such a test could lift a limit on memory.
        """
        if all(is_for_no_rows(self.branches, side) for side in self.wanted - self.taken):
            return
        case, runs = self._starts(ONE_DETECTION)[0].case, []
        for name in threshold_names(self.subject.eager):
            low, high, value = 0.0, 1.0, 1.0
            for _ in range(_HALVINGS):
                run = self._run(Twin(thresholds=frozenset({(name, value)})), case)
                runs += [run] if run and run.seen.has_result else []
                low, high = (value, high) if run and run.seen.has_result else (low, value)
                if low == high or run and ONE_DETECTION in run.seen.sides:
                    break
                value = (low + high) / 2
        best = max(runs, key=lambda run: len(self._gain(run)), default=None)
        if best and self._gain(best):
            self._export(best)

    def _refuse_a_fallback(self, side: Side) -> None:
        """In a loop, a dropped side may matter only once every round has taken it."""
        ways = [{one for one in run.seen.sides if one[0] == side[0]} for run in self.runs]
        if {side} not in ways:
            for start in self._starts(side)[:1]:
                run = self._run(Twin(frozenset({side})), start.case)
                if run and run.seen.has_result:
                    raise VerificationError(refusal(self.branches, side))

    def _starved(self, twin: Twin, side: Side) -> Iterator[Twin]:
        if is_for_no_rows(self.branches, side):
            yield from self._other_thresholds(twin, side, [1.0])

    def _other_thresholds(
        self, twin: Twin, side: Side, values: Sequence[float] = (1.0, 0.0)
    ) -> Iterator[Twin]:
        if side not in (*self.taken, ONE_DETECTION) and not twin.thresholds:
            for name in threshold_names(self.subject.eager):
                yield from (replace(twin, thresholds=frozenset({(name, v)})) for v in values)

    def _forced(self, twin: Twin, side: Side) -> Iterator[Twin]:
        # The graph holds a required side only for the case of no rows.
        if side[0] >= 0 and side not in required(self.branches):
            yield replace(twin, forced=twin.forced - {(side[0], not side[1])} | {side})
            yield from self._resized(twin, side)

    def _resized(self, twin: Twin, side: Side) -> Iterator[Twin]:
        """A side may need the size that its test promises, as a Swin's does that needs no padding.
        The model's own resize may never give that."""
        if self.branches[side[0]].get("on_sizes") and not twin.square:
            yield from (replace(twin, square=square) for square in _SQUARES)

    def _with_a_result(self, run: _Run, side: Side) -> _Run | None:
        """At another size, the model may find nothing in an image in which it did."""
        twins = run.twin, *self._other_thresholds(run.twin, side, [0.0])
        runs = (self._run(twin, start.case) for twin in twins for start in (run, *self.runs))
        return next((one for one in runs if one and side in self._gain(one)), None)

    def _repeated(self, twin: Twin, side: Side) -> Iterator[Twin]:
        """A side may need what an earlier round has left, such as its own class in a dict. The
        loop then goes through its items twice, past a test that would skip them."""
        if side[0] < 0 or side in self.taken or side in required(self.branches):
            return
        file, line = (self.branches[side[0]][key] for key in ("file", "line"))
        earlier = [
            (number, one)
            for number, one in enumerate(self.branches)
            if one["file"] == file and one["line"] < line
        ]
        for loop, outer in ((n, one) for n, one in earlier if one.get("last_line", 0) >= line):
            yield (twice := replace(twin, forced=twin.forced - {(loop, False)} | {(loop, True)}))
            for number, one in earlier[::-1]:
                if one["line"] > outer["line"] and one["handling"] == "conditional":
                    yield from chain(*(self._forced(twice, (number, way)) for way in (True, False)))

    def _lowered(self, twin: Twin, side: Side) -> Iterator[Twin]:
        """A side may need what its test promises: `topk(300)` needs 300 rows."""
        if side[0] >= 0 and side not in self.taken and "rounds" not in self.branches[side[0]]:
            branch = self.branches[side[0]]
            for text in limits_in(test_of(branch)):
                for value in (3, 2, 1):
                    number = (branch["file"], branch["line"], text, value)
                    yield replace(twin, numbers=twin.numbers | {number})

    def _search(self, changes: Changes, together: bool = False) -> None:
        """With `together`, one twin serves for as many sides as it can: exports are slow."""
        while True:
            firsts = (self._reach(side, changes, self._starts(side)) for side in self._left())
            if (run := next(filter(None, firsts), None)) is None:
                return
            for side in 2 * self._left() if together else ():  # a side may open up earlier ones
                if side not in run.seen.sides and _visits(run, side):
                    longer = self._reach(side, changes, [run])
                    run = longer if longer and self._gain(longer) > self._gain(run) else run
            self._export(run)
            if together and not self._gain(run).issubset(self.proven):
                return

    def _left(self) -> list[Side]:
        return sorted(self.wanted - self.proven.keys())

    def _starts(self, side: Side) -> list[_Run]:
        """Runs that came to the side's branch: one for each way through the code."""
        is_loop = side[0] >= 0 and "rounds" in self.branches[side[0]]  # one round is on no side
        runs = [run for run in self.runs if is_loop or _visits(run, side)] or self.runs[:1]
        runs.sort(key=lambda run: not run.seen.has_result)
        ways = {(run.twin, run.seen): run for run in runs[::-1]}
        return [run for run in runs if ways[run.twin, run.seen] is run][:_MOST_CASES]

    def _reach(self, side: Side, changes: Changes, starts: list[_Run]) -> _Run | None:
        for start in starts:
            for twin in changes(start.twin, side):
                run = None if twin in self._exported else self._run(twin, start.case)
                if run and twin.square and side in run.seen.sides:
                    run = self._with_a_result(run, side)
                if run and run.twin not in self._exported and side in self._gain(run):
                    return run
        return None

    def _gain(self, run: _Run) -> set[Side]:
        """A side that images took only on the way to an empty result still needs a result."""
        sides = self.wanted & run.seen.sides - self.proven.keys()
        if run.seen.has_result:
            return sides
        return set() if run.twin.square else sides - self.taken

    def _run(self, twin: Twin, case: Hashable) -> _Run | None:
        if (twin, case) not in self._seen:
            self._seen[twin, case] = None
            try:
                with self.changer.applied(twin, self.subject.eager):
                    # A change to a stand-in's code would not be made in what it stands for.
                    stand_ins = not (twin.forced or twin.numbers)
                    seen = self.subject.observe(case, stand_ins, twin.square)
            except Exception:  # the model cannot run with that change
                return None
            self._seen[twin, case] = seen._replace(sides=seen.sides | self.changer.reached(twin))
        known = self._seen[twin, case]
        return known and _Run(twin, case, known)

    def _export(self, run: _Run) -> None:
        twin, runs = run.twin, [run]
        self._exported.add(twin)
        for case in [one.case for one in self.runs if one.twin == Twin()]:
            known = set().union(*map(self._gain, runs))
            if known < set(self._left()) and (other := self._run(twin, case)):
                runs += [other] if self._gain(other) - known else []
        self.say(f"exporting a copy with {twin}, for code that no image reached")
        self.changer.close()
        settings = self.changer.settings_for(twin, self.settings)
        model = working_copy(self.model, self.threshold, False)
        with tempfile.TemporaryDirectory() as folder, thresholds_set(model, twin):
            try:
                manifest = self.write(model, settings, Path(folder))
            except D2TraceError:  # the change leads to code that the model itself never runs
                return
            for run in runs:
                self._compare(run, Path(folder), manifest)
        self.runs += runs

    def _compare(self, run: _Run, folder: Path, manifest: Manifest) -> None:
        sides = {side for side in self._gain(run) if self._is_alike(side, manifest)}
        try:
            with self.changer.applied(run.twin, self.subject.eager):
                self.subject.compare(run.case, run.twin.square, folder, manifest)
        except VerificationError as error:
            places = "; ".join(described(self.branches, side) for side in sorted(self._gain(run)))
            raise VerificationError(
                f"{error}\n  This is in a copy with {run.twin}, to reach {places}."
            ) from error
        self.proven.update(dict.fromkeys(sides, run.twin))

    def _is_alike(self, side: Side, manifest: Manifest) -> bool:
        """Whether the twin's file holds the branch as the model's does."""
        if side[0] < 0:
            return True
        branch = self.branches[side[0]]
        keys = ["file", "test", "handling", *["must_take"] * (side in required(self.branches))]
        return any(all(one.get(key) == branch[key] for key in keys) for one in manifest.branches)


def _visits(run: _Run, side: Side) -> bool:
    return side[0] < 0 or any(number == side[0] for number, _ in run.seen.sides)
