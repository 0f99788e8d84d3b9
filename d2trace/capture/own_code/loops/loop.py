"""Traces the body of a loop so that it holds for every round.

The first trace starts from the values before the loop, and shows what a round changes. Each later
one has symbols for all that the traces before it have shown. Only the one that shows nothing new
stays in the graph: by then, no round can start from a state that the symbols do not stand for.
"""

import ast
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import CellType
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.markers import DISCARD, ENTER, REPEAT, Branch, EitherSize, branches_of
from d2trace.capture.graph.shapes import fresh_size, require, size_tensor, upper_bound, version_of
from d2trace.capture.own_code.branches.heap import Changes, Heap, changed_keys, contents_of, refill
from d2trace.capture.own_code.branches.plan import Visit
from d2trace.capture.own_code.branches.reach import live_roots
from d2trace.capture.own_code.findings import Findings, TraceAgain
from d2trace.capture.own_code.loops.containers import Open, rows_in
from d2trace.capture.own_code.loops.outlines import Outline, Unfit, inner_outlines, taken_apart
from d2trace.capture.own_code.loops.rounds import Rounds
from d2trace.capture.own_code.loops.rows import Rows, contents_for, items_in
from d2trace.capture.own_code.loops.slots import RowsSlot, Slot, free_axes, is_as_before
from d2trace.tracing.source import Place
from d2trace.tracing.torch_private import detect_fake_mode
from d2trace.tracing.torch_private.shape_env import expression

_MOST_TRIALS = 40
_ALL = object()  # as a key: every item of a list or a dict
# Runs the body on an item, and puts what it leaves in the loop's `variables`. False after `break`.
Body = Callable[[Any], Any]


class _Learned(BaseException):
    """The next trace of the round will do better. Not an Exception, which the model might catch."""


class Loop:
    """`variables` are those that the body assigns, and `roots` lead to all else that it can reach.

    A variable that cannot be handed on is taken out of `variables`, and `lost` says why.
    """

    def __init__(
        self,
        rounds: Rounds,
        variables: dict[str, Any],
        roots: list[Any],
        found: Findings,
        at: Visit,
    ) -> None:
        self.rounds, self.variables, self.findings, self.visit = rounds, variables, found, at
        self.heap, self.sizes = Heap([variables, *roots]), detect_fake_mode().shape_env
        self.known = set(self.sizes.var_to_range)
        self.older = [one for one in self.heap.reached.values() if isinstance(one, Tensor)]
        self.slots: dict[tuple[int, Any], Slot | RowsSlot] = {}  # by holder's id, and key
        self.axes: dict[Any, int] = {}  # as `free_axes` gives them
        self.written: set[int] = set()  # the ids of the tensors that a round changes in place
        self.lost: dict[str, str] = {}
        self.always_breaks, self.spent = False, len(found.spent)

    def count_with(self, names: Collection[str]) -> None:
        """These counters, and tensors with no rows, are symbols from the first trace on. A side
        that only later rounds take could otherwise fail, as by dividing by a count of 0."""
        for name, first in self.variables.items():
            is_counter = name in names and type(first) in (int, float)
            if is_counter or any(map(_has_no_rows, taken_apart(first)[1])):
                self.slots[id(self.variables), name] = Slot(first)

    def is_in(self, file: str, statement: ast.stmt) -> bool:
        place = self.visit.place
        return file == place.file and statement.lineno <= place.line <= (statement.end_lineno or 0)

    def let_grow(self, containers: Iterable[Any]) -> None:
        """Has the next trace of the model make these so that a loop can fill them."""
        born, older = self.findings.born, self.heap.saved
        places = {born[id(one)][1] for one in containers if id(one) in born and id(one) in older}
        if places and not self.findings.obstacles:
            self.findings.plan.growing |= places
            raise TraceAgain

    def notice(self, changes: Changes, left: dict[str, Any], place: Place) -> None:
        """Of a side of a branch in the body, before it is joined to one that changes less."""
        if self.visit.site.holds(place):
            changes = {**changes, id(self.variables): {**self.variables, **left}}
        changes = {key: after for key, after in changes.items() if key in self.heap.saved}
        if self._learn(changes, dict[str, str]()):
            raise _Learned

    def trace(self, body: Body, fact: Any = None) -> None:
        """Leaves the state after the last round. `fact` holds of the sizes if there is a round."""
        for _ in range(_MOST_TRIALS):
            with suppress(_Learned), self._trial():
                return self._round(body, fact)
        raise Unfit("what its rounds change does not come to rest")

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """Takes back what a round has found that does not stay in the graph."""
        findings, versions = self.findings, list(map(version_of, self.older))
        lists: Any = findings.obstacles, findings.unset, findings.texts, findings.copied
        lengths, forks = list(map(len, lists)), findings.forks_to_end
        branches = {site: dict(entry) for site, entry in findings.branches.items()}
        self.versions = versions
        try:
            yield
        except _Learned:
            for found, length in zip(lists, lengths):
                del found[length:]
            findings.branches, findings.forks_to_end = branches, forks
            raise

    def _round(self, body: Body, fact: Any) -> None:
        count, slots = self.rounds.count, dict(self.slots)
        firsts = {key: slot.tensors(slot.first) for key, slot in slots.items()}
        places = [(key, n) for key, tensors in firsts.items() for n in range(len(tensors))]
        first = [tensor for tensors in firsts.values() for tensor in tensors]
        total = size_tensor(count, torch.int64)
        total = total * 0 if self.rounds.is_skipped else total
        number, branch = len(branches_of(self.sizes)), Branch(str(self.visit.place), fact)
        branches_of(self.sizes).append(branch)
        branch.shapes = [[], [], *self._shapes(places, first)]
        with self._inside(branch):
            entered, position, *state = ENTER([total > 0, total.new_zeros(()), *first], number)
            try:
                given = self._put(slots, state)
                inner = Heap(given.values())
                index = fresh_size(position, 0, (most := upper_bound(count)) and max(most - 1, 1))
                require(index < count)
                branch.places = expression(index), expression(count) - 1 - expression(index)
                goes_on = body(self.rounds.item(index))
                ends = self._ends(slots, inner)
                onward = [t for key, slot in slots.items() for t in slot.tensors(ends[key])]
                before, self.axes = self.axes, free_axes(self.axes, places, first, state, onward)
                if _grouped(before) != _grouped(self.axes) or self._forget_values(entered):
                    raise _Learned
            except _Learned:
                self._forget_values(entered)
                self.heap.undo()
                DISCARD(entered)
                raise
            except BaseException:
                self.heap.undo()
                raise
            self.always_breaks, position = goes_on is False, position + 1
            going = position < total
            going = going if goes_on is True else going & torch.full((), goes_on, dtype=torch.bool)
            last = REPEAT(entered, [going, position, *onward], number)[2:]
        results = self._put(slots, last)
        self._link([(slots[key].first, ends[key], results[key]) for key in slots])

    @contextmanager
    def _inside(self, branch: Branch) -> Iterator[None]:
        self.findings.loops.append(self)
        try:
            with self.findings.noise.on_one_side():
                yield
        finally:
            branch.leave()
            self.findings.loops.pop()

    def _shapes(self, places: list[Any], first: list[Tensor]) -> list[list[Any]]:
        for place, tensor in zip(places, first):  # there may be none yet, but there will be
            grows = isinstance(self.slots[place[0]], RowsSlot) or _has_no_rows(tensor)
            if grows and (place, 0) not in self.axes:
                self.axes[place, 0] = hash((str(tensor.shape[0]), place[0]))
        free = {group: EitherSize(0, None) for group in self.axes.values()}
        return [
            [
                free[self.axes[place, axis]] if (place, axis) in self.axes else expression(size)
                for axis, size in enumerate(tensor.shape)
            ]
            for place, tensor in zip(places, first)
        ]

    def _put(self, slots: dict[Any, Any], state: list[Tensor]) -> dict[Any, Any]:
        """Gives each slot the value that `state` holds for it."""
        tensors = iter(state)
        values = {key: slot.value(tensors) for key, slot in slots.items()}
        if self in self.findings.loops:
            self._link([(slots[key].first, slots[key].first, values[key]) for key in slots])
        for (number, key), value in values.items():
            holder = self.heap.saved[number][0]
            contents = contents_for(type(holder), value) if key is _ALL else contents_of(holder)
            if key is not _ALL:
                contents[key] = value
            refill(holder, contents)
            self.findings.written_on_a_side.add((number, key if type(contents) is dict else None))
        return values

    def _link(self, triples: list[tuple[Any, Any, Any]]) -> None:
        """The last of each may be one of the other two, in eager."""
        live = cache(lambda: Heap(live_roots(self.findings)).reached)
        copies = [one for one in triples if not isinstance(one[2], Rows)]
        self.findings.aliases.link(copies, lambda old: id(old) in live(), self.visit)

    def _ends(self, slots: dict[Any, Any], inner: Heap) -> dict[Any, Any]:
        """Takes back the round, and gives what it left in each slot."""
        changes, problems = self.heap.undo(), dict[str, str]()
        if self._learn(changes, problems):
            raise _Learned
        for name, reason in problems.items():
            raise Unfit(f"`{name}` is {reason}")
        if any(id(one) in self.heap.reached for one in self.findings.spent[self.spent :]):
            raise Unfit("its rounds share an iterator")
        if (changed := self.heap.changed_for_good()) is not None:
            raise Unfit(f"it changes a {type(changed).__name__}")
        holders = [self.heap.saved[number] for number, _ in slots if number != id(self.variables)]
        holders += [inner.saved[number] for number in inner.undo()]
        self._refuse_shared_objects(slots.values(), holders)
        for container, rows in self.rounds.sources:
            if rows_in(container) is not rows or (id(container), _ALL) in slots:
                raise Unfit("it changes the list or dict that it goes through")
        ends = {}
        for number, key in slots:
            after = changes.get(number, self.heap.saved[number][1])
            ends[number, key] = items_in(after) if key is _ALL else after[key]
        return ends

    def _refuse_shared_objects(self, slots: Iterable[Any], changed: list[tuple[Any, Any]]) -> None:
        """A round gets a copy of an object, which in eager may be one that it changes."""
        forms = [
            (part.kind, part.keys)
            for slot in slots
            for part in inner_outlines(getattr(slot, "outline", None))
            if isinstance(part, Outline)
        ]
        for holder, before in changed:
            keys = before if isinstance(before, dict) else range(len(before))
            if (type(holder), tuple(keys)) in forms:
                raise Unfit("it both changes an object in place, and replaces one of that kind")

    def _learn(self, changes: Changes, problems: dict[str, str]) -> bool:
        """Widens the slots to hold `changes`. Returns whether any had to be."""
        grown = [self.heap.saved[n][0] for n, after in changes.items() if self._resized(n, after)]
        self.let_grow(grown)
        learned = False
        for number in {*changes, *(number for number, _ in self.slots)}:
            holder, before = self.heap.saved[number]
            after, name = changes.get(number, before), self.heap.names.get(number)
            for key, first, last in self._changed(holder, before, after):
                try:
                    learned |= self._hold((number, key), first, last)
                except Unfit as reason:
                    if holder is self.variables:
                        learned |= self._lose(key, str(reason))
                    elif not self._is_log(holder, key):
                        problems[key if type(key) is str else name or "a value"] = str(reason)
        return learned

    def _resized(self, number: int, after: Any) -> bool:
        return len(after) != len(self.heap.saved[number][1])

    def _changed(self, holder: Any, before: Any, after: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Each key whose value may differ, with its values before and after."""
        lists = [items_in(one) for one in (before, after)] if isinstance(holder, Open) else []
        if any(isinstance(one, Rows) for one in lists):
            if lists[0] is not lists[1]:
                yield _ALL, lists[0], lists[1]
        elif isinstance(before, dict):
            keys = [*changed_keys(before, after), *(k for n, k in self.slots if n == id(holder))]
            for key in dict.fromkeys(keys):
                if key in before or holder is not self.variables:
                    yield key, before.get(key, _ALL), after.get(key, _ALL)
        elif isinstance(before, list) and len(before) == len(after):
            yield from zip(range(len(before)), before, after)
        elif type(holder) is not CellType or before or after:
            yield None, _ALL, _ALL

    def _hold(self, place: tuple[int, Any], first: Any, last: Any) -> bool:
        if first is _ALL or last is _ALL:
            raise Unfit("first set in the loop, or changes its length there")
        if place in self.slots:
            return self.slots[place].widen(last, self.known)
        if is_as_before(first, last):
            return False
        slot = RowsSlot(first) if place[1] is _ALL else Slot(first)
        slot.widen(last, self.known)
        self.slots[place] = slot
        return True

    def _lose(self, name: str, reason: str) -> bool:
        """That does no harm unless the model goes on to read it."""
        self.lost[name] = reason
        self.slots.pop((id(self.variables), name), None)
        self.heap.saved[id(self.variables)][1].pop(name)
        return True

    def _is_log(self, holder: Any, key: Any) -> bool:
        findings = self.findings
        key = key if isinstance(contents_of(holder), dict) else None
        return id(holder) in findings.lasting and findings.is_only_logged(holder, key)

    def _forget_values(self, entered: Tensor) -> bool:
        """Of the tensors that a round changes in place. Returns whether there were further ones."""
        pairs = zip(self.older, self.versions)
        new = [t for t, old in pairs if version_of(t) != old and id(t) not in self.written]
        for tensor in new:
            self.written.add(id(tensor))
            if getattr(tensor, "constant", None) is not None:  # the tracer knows its value
                tensor.copy_(torch.where(entered, tensor, tensor))
        return bool(new)


def _has_no_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and bool(value.ndim) and expression(value.shape[0]) == 0


def _grouped(axes: dict[Any, int]) -> tuple[set[Any], int]:
    return set(axes), len(set(axes.values()))
