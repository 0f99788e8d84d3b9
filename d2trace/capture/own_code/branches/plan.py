"""What earlier traces have shown about the branches whose sides cannot be joined at once.

First both sides take in the rest of their function or loop. Then they take in that of its callers,
one by one. If that fails too, a side that is only for no rows is left out. A loop of many rounds
around such a branch is first tried as a loop, as written out it would have too many paths.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from d2trace.manifest import Test
from d2trace.tracing.source import Place

Statement = tuple[str, int]  # of a function's body: its file and first line


@dataclass(frozen=True)
class Visit:
    """One time that the trace came to a branch."""

    site: Any
    place: Place
    empty_side: bool | None  # the outcome that means no rows
    rows_in: frozenset[str]  # the variables that may have rows although the test has found none
    blocks: Any  # whose sides could take in more
    outward: tuple[Statement, ...]  # those that it could split, the nearest first
    on_sizes: bool = False  # the test depends on the image's size alone


@dataclass
class Plan:
    """Branches go by their site's `key`."""

    forced: Mapping[Test, bool] = field(default_factory=dict)  # by verification
    met: dict[Any, Place] = field(default_factory=dict)  # every test on data, in any trace
    to_end: set[Any] = field(default_factory=set)
    splits: dict[Any, set[Statement]] = field(default_factory=lambda: defaultdict(set))
    # For each split statement: which of the tensors that it can reach it changes in place.
    written: dict[Statement, set[int]] = field(default_factory=lambda: defaultdict(set))
    may_go: set[Any] = field(default_factory=set)
    joinable: set[Any] = field(default_factory=set)  # by making up what the empty side lacks
    joined: set[Any] = field(default_factory=set)  # so, as taking in more did not help
    dropped: set[Any] = field(default_factory=set)
    fields_asked_for: set[str] = field(default_factory=set)  # with `has`: none may be made up
    growing: set[Any] = field(default_factory=set)  # where the containers that loops fill start
    kept: dict[Any, bool] = field(default_factory=dict)  # loops of a fixed length; False if in vain

    def size(self) -> int:
        parts = self.to_end, *self.splits.values(), self.joined, self.dropped, self.fields_asked_for
        return sum(map(len, parts)) + sum(2 - is_kept for is_kept in self.kept.values())

    def statements(self) -> frozenset[Statement]:
        return frozenset().union(*(v for key, v in self.splits.items() if self.is_wide(key)))

    def is_wide(self, key: Any) -> bool:
        """Whether its `to_end` and `splits` still hold."""
        return key not in self.dropped and key not in self.joined

    def widen(self, visit: Visit) -> bool:
        """Lets the sides take in more code, if there is any."""
        if visit.empty_side is not None:
            self.may_go.add(visit.site.key)
        blocks = visit.blocks
        if not self.is_wide(visit.site.key):
            return False
        if blocks is None or blocks.to_end is None or blocks.key in self.to_end:
            return self.split(visit, visit.outward)
        while blocks is not None and blocks.to_end is not None:
            self.to_end.add(blocks.key)
            blocks = blocks.outer
        return True

    def split(self, visit: Visit, statements: Iterable[Statement]) -> bool:
        """At the first of `statements` that it has not tried."""
        tried = self.splits[visit.site.key]
        for statement in statements:
            if statement not in tried and self.is_wide(visit.site.key):
                tried.add(statement)
                return True
        return False

    def give_up(self, keys: Iterable[Any]) -> None:
        """For sides that are only for no rows: what follows may be more than can be traced."""
        for key in keys:
            is_joinable = key in self.joinable and key not in self.joined
            (self.joined if is_joinable else self.dropped).add(key)
