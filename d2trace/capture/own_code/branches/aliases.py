"""After `kept = found[keep] if test else found`, `kept` is `found` on one side only.

In the trace it is a new object on both. That is the same unless the model changes one of the two
and then reads the other, or asks whether they are one. Those are found here.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from d2trace.capture.own_code.branches.heap import Heap, contents_of, has_own_attributes, is_same
from d2trace.capture.own_code.branches.plan import Visit
from d2trace.capture.own_code.branches.reach import live_roots
from d2trace.capture.own_code.findings import Findings
from d2trace.tracing.patcher import Patcher, unpatched

_REASON = "two names share an object on one side only, and the model goes on to {}"


class _Link:
    """To the other object, with what that held when the branch of `visit` ended."""

    def __init__(self, other: Any, visit: Visit) -> None:
        self.other, self.visit = other, visit
        self.renew()

    def renew(self) -> None:
        self.state = _state(self.other)

    def has_changed(self) -> bool:
        return not is_same(_state(self.other), self.state)


class Aliases:
    def __init__(self, findings: Findings, patcher: Patcher) -> None:
        self.findings, self.patcher = findings, patcher
        self.links: dict[int, list[_Link]] = defaultdict(list)
        self.made: list[_Link] = []
        self.watched: set[type] = set()
        self.polled: list[tuple[Any, _Link]] = []  # of types whose reads cannot be seen
        self.is_paused = False

    def link(self, copies: Iterable[tuple[Any, Any, Any]], is_live: Any, visit: Visit) -> None:
        """For each two values of the sides, and the one made for both."""
        pairs = [(old, made) for *olds, made in copies for old in olds if _can_change(old)]
        uses = Counter(id(old) for old, _ in pairs)
        for old, made in pairs:
            is_seen = isinstance(old, Tensor) or self._watch(type(old))
            if not (is_seen or uses[id(old)] > 1 or is_live(old)):
                continue
            self.made += (to_old := _Link(old, visit)), (to_made := _Link(made, visit))
            for link in [to_old, *self.links[id(old)]]:
                for one, other in ((made, link), (link.other, to_made)):
                    self.links[id(one)].append(other)
                    self.polled += [] if is_seen else [(one, other)]

    def intact_since(self, start: int) -> list[_Link]:
        return [link for link in self.made[start:] if not link.has_changed()]

    @contextmanager
    def joining(self, intact: list[_Link]) -> Iterator[None]:
        """Taking back a side, and joining it, is no change to the links that it left `intact`."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False
        for link in intact:
            link.renew()

    def check_identity(self, one: Any, other: Any) -> None:
        for link in self.links.get(id(one), ()):
            if link.other is other and one is not other:
                self.findings.start_over(link.visit, _REASON.format("ask whether they do"))

    def poll(self) -> None:
        """Call before each operator: a list or a dict can only matter through one."""
        for entry in [one for one in self.polled if not self.is_paused and one[1].has_changed()]:
            if id(entry[0]) in Heap(live_roots(self.findings)).reached:
                self.findings.start_over(entry[1].visit, _REASON.format("change it"))
            self.polled = [one for one in self.polled if one is not entry]

    def _watch(self, kind: type) -> bool:
        """Whether reads of its attributes are seen. Python's own classes cannot be patched."""
        if kind not in self.watched and not issubclass(kind, (list, dict, SimpleNamespace)):
            self.patcher.patch(kind, "__getattribute__", self._reading(kind))
            self.watched.add(kind)
        return kind in self.watched

    def _reading(self, kind: type) -> Callable[[Any, str], Any]:
        stock = unpatched(kind.__getattribute__)

        def read(value: Any, name: str) -> Any:
            is_read = not self.is_paused and not name.startswith("__")
            for link in self.links.get(id(value), ()) if is_read else ():
                if link.has_changed():
                    self.links[id(value)] = []
                    self.findings.start_over(link.visit, _REASON.format("change it"))
            return stock(value, name)

        return read


def _can_change(value: Any) -> bool:
    return isinstance(value, (Tensor, list, dict)) or has_own_attributes(value)


def _state(value: Any, is_top: bool = True) -> list[Any]:
    """What it holds, down to the objects that have links of their own."""
    if not (isinstance(value, (list, dict)) or is_top and has_own_attributes(value)):
        return [value]
    contents = contents_of(value)
    items = [*contents, *contents.values()] if isinstance(contents, dict) else contents
    return [value, *(leaf for item in items for leaf in _state(item, False))]
