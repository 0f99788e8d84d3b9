"""Traces both sides of a branch, and gives back what either may have left."""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from d2trace.torch_export.branches.heap import Heap, changed_keys, refill
from d2trace.torch_export.branches.joining import UNSET, Joiner, Later, Unjoinable
from d2trace.torch_export.branches.markers import SIDE, Branch, branches_of
from d2trace.torch_export.branches.reach import live_roots
from d2trace.torch_export.findings import Findings, Visit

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


def fork(
    test: Any, sides: tuple[Side, Side], reachable: Iterable[Any], findings: Findings, visit: Visit
) -> Joined:
    """`test` is a symbolic bool or a 0-D bool tensor. Each side returns values by name."""
    sizes, heap = sizes_of(test), Heap(reachable)
    number, branch = len(branches_of(sizes)), Branch(str(visit.place), fact_of(test))
    branches_of(sizes).append(branch)
    marker = test if isinstance(test, Tensor) else torch.full((), test, dtype=torch.bool)
    outer, left, changes, unjoined = set(sizes.var_to_range), [], [], {}
    live = functools.cache(lambda: Heap(live_roots(findings)).reached)
    aliases, intact = findings.aliases, []
    with ExitStack() as stack:
        stack.callback(branch.leave)
        for outcome, side in zip((True, False), sides):
            marker, links = SIDE(marker, [], number, outcome), len(aliases.made)
            left.append(side())
            intact += aliases.intact_since(links)
            changes.append(heap.undo())
            if (changed := heap.changed_for_good()) is not None:
                unjoined[STATE] = f"a changed {type(changed).__name__}"
        stack.enter_context(aliases.joining(intact))
        joiner = Joiner(sizes, number, outer, changes)
        contents, spoilt = _merge_state(joiner, heap, findings)
        for key, why in spoilt.items():  # that does no harm where only the sides' variables lead
            others = [held for one in changes for other, held in one.items() if other != key]
            if key in live() or key in Heap(others).reached:
                unjoined[STATE] = why
        values = {}
        for name in {**left[0], **left[1]}:
            pair = [one.get(name, UNSET) for one in left]
            try:
                for key in spoilt.keys() & Heap(pair if spoilt else ()).reached:
                    raise Unjoinable(spoilt[key])
                if any(value is LOST for value in pair):
                    raise Unjoinable("")
                values[name] = joiner.merge(*pair)
            except Unjoinable as reason:
                unjoined[name] = str(reason)
        joiner.finish(marker)
        branch.leave()
        for holder, later in contents:
            refill(holder, later())
        joined = Joined({name: get() for name, get in values.items()}, unjoined, joiner, left[0])
        copies = [(one, other, later()) for one, other, later in joiner.copies]
    aliases.link(copies, lambda old: id(old) in heap.reached and id(old) in live(), visit)
    return joined


def _merge_state(
    joiner: Joiner, heap: Heap, findings: Findings
) -> tuple[list[tuple[Any, Later]], dict[int, str]]:
    """Each holder that a side changed, with its joint contents; and by id, why some have none."""
    contents, spoilt = [], {}
    for key, after in {**joiner.changes[1], **joiner.changes[0]}.items():
        holder, before = heap.saved[key]
        for one in joiner.changes:
            keys = changed_keys(before, one.get(key, before))
            findings.written_on_a_side.update((key, name) for name in keys)
        try:
            contents.append((holder, joiner.merge_contents(holder, holder)))
        except Unjoinable as reason:
            spoilt[key] = str(reason)
            refill(holder, after)
    return contents, spoilt
