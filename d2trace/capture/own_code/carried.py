"""What one image leaves in the model, its classes or its modules' globals for the next.

A trace takes all of it back. Where it depends on the image, a second trace starts with a marker in
its place: if that one never touches the marker, every path sets the value before it reads it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from torch import fx

from d2trace.capture.graph.shapes import content_symbols
from d2trace.capture.own_code.branches.heap import Heap, changed_keys, contents_of, refill
from d2trace.capture.own_code.findings import Findings
from d2trace.capture.own_code.ownership import is_own_class
from d2trace.capture.own_code.statefulness import refuse_state
from d2trace.capture.own_code.uses import deciding_use, first_mention
from d2trace.tracing.state import tensors_in


@dataclass(frozen=True, eq=False)
class Carried:
    holder: Any
    key: Any  # None for all of a list or a set
    name: str  # by which the model's code gets at it


class MarkerRead(BaseException):
    """Not an Exception, which the model's code might catch."""


class _Marker:
    def _read(self, *_args: Any) -> Any:
        raise MarkerRead

    __bool__ = __eq__ = __ne__ = __repr__ = __format__ = _read
    __hash__ = None  # type: ignore[assignment]


class State:
    """`varying` names what eager runs have shown to depend on the image."""

    def __init__(self, roots: Iterable[Any], varying: Collection[str]) -> None:
        self.roots, self.varying = list(roots), varying
        self.carried: list[Carried] = []
        self.marked: list[Carried] = []
        self.codes: list[CodeType] = []

    @contextmanager
    def taken_back(self, findings: Findings) -> Iterator[None]:
        heap = Heap(self.roots)
        self.codes = [function.__code__ for function in heap.functions]

        def is_only_logged(holder: Any, key: Any) -> bool:
            one = Carried(holder, key, str(heap.names.get(id(holder), key)))
            return self._use(one, {one.name}) is None

        findings.lasting, findings.is_only_logged = heap.saved.keys(), is_only_logged
        for one in self.marked:
            refill(one.holder, {**contents_of(one.holder), one.key: _Marker()})
        try:
            yield
        finally:
            self.carried = []
            for number, after in heap.undo().items():
                holder, before = heap.saved[number]
                for key in changed_keys(before, after):
                    name = heap.names.get(number, key)
                    if (
                        (number, key) in findings.written_on_a_side
                        or name in self.varying
                        or _depends_on_image(after if key is None else after.get(key))
                    ):
                        self.carried.append(Carried(holder, key, str(name)))

    def _use(self, one: Carried, names: set[str]) -> tuple[str, int] | None:
        """A line from which it may reach the results."""
        if use := deciding_use(one.name, names, self.codes):
            return use
        stock = (vars(cls) for cls in type(one.holder).__mro__ if not is_own_class(cls))
        codes = [f.__code__ for space in stock for f in space.values() if type(f) is FunctionType]
        if first_mention(one.name, codes):  # detectron2 reads it, or torch
            return first_mention(one.name, [*self.codes, *codes])
        return None

    def check(self, graph: fx.GraphModule, again: Callable[[], fx.GraphModule | None]) -> None:
        """Raises if the results may depend on the image before. `again` traces once more."""
        names = {one.name for one in self.carried}
        uses = {one: use for one in self.carried if (use := self._use(one, names))}
        if not uses:
            return
        self.marked = list(uses)
        if all(one.key is not None for one in uses):
            with suppress(MarkerRead):
                if (second := again()) is not None and second.code == graph.code:
                    return
        one = next((one for one in uses if one.key is None), next(iter(uses)))
        refuse_state(one.name, uses[one])


def _depends_on_image(value: Any) -> bool:
    if isinstance(value, (list, tuple, set, dict)):
        return any(map(_depends_on_image, value.values() if isinstance(value, dict) else value))
    sizes = [value, *(size for tensor in tensors_in(value) for size in tensor.shape)]
    return any(map(content_symbols, sizes))
