"""After `kept = found[keep] if test else found`, `kept` is `found` on one side only.

In the trace it is a new object on both. That is the same unless the model changes one of the two
and then reads the other, or asks whether they are one. Those are found here.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from d2trace.torch_export.branches.heap import Heap, contents_of, has_own_attributes, is_same
from d2trace.torch_export.branches.reach import live_roots
from d2trace.torch_export.findings import Findings, Visit
from d2trace.tracing.patcher import Patcher, unpatched

_REASON = "two names share an object on one side only, and the model goes on to {}"
_Link = tuple[Any, list[Any], Visit]  # the other object, what it held, and the branch


class Aliases:
    def __init__(self, findings: Findings, patcher: Patcher) -> None:
        self.findings, self.patcher = findings, patcher
        self.links: dict[int, list[_Link]] = defaultdict(list)
        self.watched: set[type] = set()
        self.polled: list[tuple[Any, _Link]] = []  # of types whose reads cannot be seen

    def link(self, copies: Iterable[tuple[Any, Any, Any]], is_live: Any, visit: Visit) -> None:
        """For each two values of the sides, and the one made for both."""
        pairs = [(old, made) for *olds, made in copies for old in olds if _can_change(old)]
        uses = Counter(id(old) for old, _ in pairs)
        for old, made in pairs:
            is_seen = isinstance(old, Tensor) or self._watch(type(old))
            if not (is_seen or uses[id(old)] > 1 or is_live(old)):
                continue
            for link in [(old, _state(old), visit), *self.links[id(old)]]:
                for one, other in ((made, link), (link[0], (made, _state(made), visit))):
                    self.links[id(one)].append(other)
                    self.polled += [] if is_seen else [(one, other)]

    def check_identity(self, one: Any, other: Any) -> None:
        for partner, _, visit in self.links.get(id(one), ()):
            if partner is other and one is not other:
                self.findings.start_over(visit, _REASON.format("ask whether they do"))

    def poll(self) -> None:
        """Call before each operator: a list or a dict can only matter through one."""
        for entry in [one for one in self.polled if _has_changed(one[1])]:
            self.polled = [one for one in self.polled if one is not entry]
            if id(entry[0]) in Heap(live_roots(self.findings)).reached:
                self.findings.start_over(entry[1][2], _REASON.format("change it"))

    def _watch(self, kind: type) -> bool:
        """Whether reads of its attributes are seen. Python's own classes cannot be patched."""
        if kind not in self.watched and not issubclass(kind, (list, dict, SimpleNamespace)):
            self.patcher.patch(kind, "__getattribute__", self._reading(kind))
            self.watched.add(kind)
        return kind in self.watched

    def _reading(self, kind: type) -> Callable[[Any, str], Any]:
        stock = unpatched(kind.__getattribute__)

        def read(value: Any, name: str) -> Any:
            links = self.links.get(id(value), ()) if not name.startswith("__") else ()
            for link in filter(_has_changed, links):
                self.links[id(value)] = []
                self.findings.start_over(link[2], _REASON.format("change it"))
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


def _has_changed(link: _Link) -> bool:
    return not is_same(_state(link[0]), link[1])
