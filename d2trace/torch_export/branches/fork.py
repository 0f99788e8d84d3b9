"""Traces both sides of a branch, and gives back what either may have left."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CellType
from typing import Any

import torch
from torch import Tensor

from d2trace.torch_export.branches.heap import Heap, refill
from d2trace.torch_export.branches.joining import UNSET, Joiner, Unjoinable
from d2trace.torch_export.branches.markers import SIDE, Branch, branches_of

Side = Callable[[], dict[str, Any]]


@dataclass
class Joined:
    values: dict[str, Any]
    unjoined: dict[str, str]  # names that have no value now, and why; "" is for changed objects
    filled_in: bool | None
    first: dict[str, Any]  # the values of the side where the test holds, to go on with regardless


def sizes_of(test: Any) -> Any:
    return test.fake_mode.shape_env if isinstance(test, Tensor) else test.node.shape_env


def fact_of(test: Any) -> Any:
    return None if isinstance(test, Tensor) else test.node.expr


def fork(test: Any, then: Side, otherwise: Side, reachable: Iterable[Any], where: str) -> Joined:
    """`test` is a symbolic bool or a 0-D bool tensor. Each side returns values by name."""
    sizes, heap = sizes_of(test), Heap(reachable)
    number, branch = len(branches_of(sizes)), Branch(where, fact_of(test))
    branches_of(sizes).append(branch)
    marker = test if isinstance(test, Tensor) else torch.full((), test, dtype=torch.bool)
    outer, left, changes, unjoined = set(sizes.var_to_range), [], [], {}
    try:
        for outcome, side in ((True, then), (False, otherwise)):
            marker = SIDE(marker, [], number, outcome)
            left.append(side())
            changes.append(heap.undo())
            if (changed := heap.changed_for_good()) is not None:
                kind = (
                    "variable of another function"
                    if type(changed) is CellType
                    else type(changed).__name__
                )
                unjoined[""] = f"a changed {kind}"
        joiner = Joiner(sizes, number, outer, changes)
        values, contents = {}, []
        for key in {**changes[0], **changes[1]}:
            container = heap.saved[key][0]
            try:
                contents.append((container, joiner.merge_contents(container, container)))
            except Unjoinable as reason:
                unjoined[""] = str(reason)
                refill(container, changes[0].get(key, changes[1].get(key)))
        for name in {**left[0], **left[1]}:
            try:
                values[name] = joiner.merge(left[0].get(name, UNSET), left[1].get(name, UNSET))
            except Unjoinable as reason:
                unjoined[name] = str(reason)
        joiner.finish(marker)
    finally:
        branch.leave()
    for container, later in contents:
        refill(container, later())
    return Joined({n: later() for n, later in values.items()}, unjoined, joiner.filled_in, left[0])
