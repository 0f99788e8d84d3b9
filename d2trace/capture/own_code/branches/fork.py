"""Traces both sides of a branch, and gives back what either may have left."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from d2trace.capture.graph.markers import SIDE, Branch, branches_of
from d2trace.capture.own_code.branches.heap import Changes, Heap, changed_keys, refill
from d2trace.capture.own_code.branches.joining import UNSET, Joiner, Later, Unjoinable
from d2trace.capture.own_code.branches.plan import Visit
from d2trace.capture.own_code.branches.reach import live_roots
from d2trace.capture.own_code.branches.unread import Unread
from d2trace.capture.own_code.findings import Findings

Side = Callable[[], dict[str, Any]]
LOST = object()  # in place of a variable to which a branch within the side gave no joint value
STATE = "the state"  # among the names in `unjoined`, for changed objects


@dataclass
class Joined:
    values: dict[str, Any]
    unjoined: dict[str, str]  # names that have no value now, and why
    joiner: Joiner
    first: dict[str, Any]  # the values of the side where the test holds, to go on with regardless


def sizes_of(test: Any) -> Any:
    return test.fake_mode.shape_env if isinstance(test, Tensor) else test.node.shape_env


def fact_of(test: Any) -> Any:
    return None if isinstance(test, Tensor) else test.node.expr


class Fork:
    """Starts on the side where `test`, a symbolic bool or a 0-D bool tensor, holds.

    `heap` is the state that both sides start from. Each side leaves values by name.
    """

    def __init__(self, test: Any, heap: Heap, findings: Findings, visit: Visit) -> None:
        self.sizes, self.heap, self.findings, self.visit = sizes_of(test), heap, findings, visit
        branches, self.outer = branches_of(self.sizes), set(self.sizes.var_to_range)
        self.number, self.branch = len(branches), Branch(str(visit.place), fact_of(test))
        branches.append(self.branch)
        self.left: list[dict[str, Any]] = []
        self.changes: list[Changes] = []
        self.intact: list[Any] = []
        self.unjoined: dict[str, str] = {}
        self.marker = test if isinstance(test, Tensor) else torch.full((), test, dtype=torch.bool)
        findings.open_forks.append(self)
        self.scope = ExitStack()
        self.scope.callback(findings.open_forks.remove, self)
        self.scope.callback(self.branch.leave)
        self.scope.enter_context(findings.noise.on_one_side())
        self._start_side(True)

    def close(self) -> None:
        self.scope.close()

    def next_side(self, left: dict[str, Any]) -> None:
        self._end_side(left)
        self._start_side(False)

    def _start_side(self, outcome: bool) -> None:
        self.marker = SIDE(self.marker, [], self.number, outcome)
        self.links = len(self.findings.aliases.made)

    def _end_side(self, left: dict[str, Any]) -> None:
        self.left.append(left)
        self.intact += self.findings.aliases.intact_since(self.links)
        self.changes.append(self.heap.undo())
        for loop in self.findings.loops[-1:]:
            loop.notice(self.changes[-1], left, self.visit.place)
        if (changed := self.heap.changed_for_good()) is not None:
            self.unjoined[STATE] = f"a changed {type(changed).__name__}"

    def join(self, left: dict[str, Any]) -> Joined:
        self._end_side(left)
        heap, aliases, unjoined = self.heap, self.findings.aliases, self.unjoined
        live = cache(lambda: Heap(live_roots(self.findings)).reached)
        with aliases.joining(self.intact):
            joiner = Joiner(self.sizes, self.number, self.outer, self.changes)
            contents, spoilt = self._merge_state(joiner)
            for key, why in spoilt.items():  # no harm where only the sides' variables lead
                others = [v for one in self.changes for other, v in one.items() if other != key]
                if key in live() or key in Heap(others).reached:
                    unjoined[STATE] = why
            joiner.spoilt = spoilt
            values = self._merge_values(joiner)
            joiner.finish(self.marker)
            self.close()
            for holder, later in contents:
                refill(holder, later())
            joined = Joined({n: get() for n, get in values.items()}, unjoined, joiner, self.left[0])
            copies = [(one, other, later()) for one, other, later in joiner.copies]
        aliases.link(copies, lambda old: id(old) in heap.reached and id(old) in live(), self.visit)
        return joined

    def _merge_values(self, joiner: Joiner) -> dict[str, Later]:
        values = {}
        for name in {**self.left[0], **self.left[1]}:
            pair = [one.get(name, UNSET) for one in self.left]
            try:
                if any(value is LOST for value in pair):
                    raise Unjoinable("")
                values[name] = joiner.merge(*pair)
            except Unjoinable as reason:
                self.unjoined[name] = str(reason)
        return values

    def _merge_state(self, joiner: Joiner) -> tuple[list[tuple[Any, Later]], dict[int, str]]:
        """Each changed holder with its joint contents; and by id, why some have none."""
        contents, spoilt = [], {}
        for key in {**self.changes[1], **self.changes[0]}:
            holder, before = self.heap.saved[key]
            afters = [one.setdefault(key, before) for one in self.changes]
            names = {name for after in afters for name in changed_keys(before, after)}
            self.findings.written_on_a_side.update((key, name) for name in names)
            for name in names if key in self.findings.lasting else ():
                self._set_aside(joiner, key, name)
            try:
                contents.append((holder, joiner.merge_contents(holder, holder)))
            except Unjoinable as reason:
                spoilt[key] = str(reason)
        return contents, spoilt

    def _set_aside(self, joiner: Joiner, key: int, name: Any) -> None:
        """A log or a note in the model need not be joined. `name` is None for a list or a set."""
        holder, before = self.heap.saved[key]
        afters = [one[key] for one in self.changes]
        if name is not None and all(name in after for after in afters):
            try:
                joiner.merge(*(after[name] for after in afters))
            except Unjoinable as reason:
                unread = Unread(
                    partial(self.findings.start_over, self.visit, f"it leaves {reason}")
                )
                afters = [{**after, name: unread} for after in afters]
        elif self.findings.is_only_logged(holder, name):
            if name is None:
                afters = [before, before] if len(afters[0]) != len(afters[1]) else afters
            else:
                afters = [{k: v for k, v in after.items() if k != name} for after in afters]
        for one, after in zip(self.changes, afters):
            one[key] = after
