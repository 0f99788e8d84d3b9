"""What one trace learns about the model's code: its branches, and what stands in the way."""

import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from d2trace.capture.own_code.branches.plan import Plan, Visit
from d2trace.capture.own_code.noise import Noise
from d2trace.tracing.source import Place, model_places, own_place

_CONVERTIBLE = ("truth", "number", "count", "container")
_FINE_IN_LOOPS = ("branch", "symbol", "container", "truth")
_MANY_ROUNDS = 7


class TraceAgain(BaseException):
    """The next trace will do better. Not an Exception, which the model's code might catch."""


@dataclass(frozen=True)
class Obstacle:
    kind: str  # a key of explain.py's table
    place: Place | None
    detail: str = ""
    owners: tuple[Any, ...] = ()  # each `self` on the stack, innermost last
    module_name: str = ""  # where converting the code may help


@dataclass
class Findings:
    plan: Plan = field(default_factory=Plan)
    converted: Collection[str] = ()  # modules
    on_call: Callable[[Any], None] = lambda _function: None  # sees what converted code calls
    on_error: Callable[[Exception], None] = lambda _error: None  # and what comes to its handlers
    lasting: Collection[int] = ()  # the ids of the holders that outlive the call
    is_only_logged: Callable[[Any, Any], bool] = lambda _holder, _key: False
    branches: dict[Any, dict[str, Any]] = field(default_factory=dict)
    met: set[Any] = field(default_factory=set)  # the keys of the tests on data
    obstacles: list[Obstacle] = field(default_factory=list)
    unset: list[tuple[str, Visit, str]] = field(default_factory=list)  # variables, and why
    several_cases: set[tuple[Any, bool]] = field(default_factory=set)  # sides that branch again
    noise: Noise = field(default_factory=Noise)
    handlers: list[Callable[[], Any]] = field(default_factory=list)  # each gives what it catches
    forking: dict[FrameType, Any] = field(default_factory=dict)  # the `Blocks` and cells of each
    forks_to_end: int = 0
    open_forks: list[Any] = field(default_factory=list)
    splits: list[Any] = field(default_factory=list)  # the statements that are being split
    made_up: set[str] = field(default_factory=set)  # fields that a side without rows lacked
    written_on_a_side: set[tuple[int, Any]] = field(default_factory=set)  # holder's id, and key
    texts: list[list[Place]] = field(default_factory=list)  # where symbols became text: the stack
    roundings: list[tuple[Any, str]] = field(default_factory=list)  # of fractions: result, place
    loops: list[Any] = field(default_factory=list)  # whose bodies are being traced
    written_out: dict[Any, int] = field(default_factory=dict)  # loops, with their fixed lengths
    rounds: Any = None  # of the `for` whose loop is about to be traced
    spent: list[Any] = field(default_factory=list)  # the iterators that loops have used up
    born: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # a list or dict, and its place
    copied: list[tuple[Any, Place | None]] = field(default_factory=list)  # `Heap.saved` of items
    aliases: Any = None  # `Aliases`, while the model runs

    def add(self, kind: str, detail: str = "", place: Place | None = None) -> None:
        """Note an obstacle at the model's current line. The caller goes on with a guess."""
        may_help = kind in _FINE_IN_LOOPS and not (kind == "branch" and self.plan.may_go)
        if may_help and self._keep_a_loop(2, only_comprehensions=kind == "truth"):
            raise TraceAgain
        stack, place = model_places(), place or own_place()
        owners = tuple(at.frame.f_locals.get("self") for at in stack)
        module_name = stack[-1].frame.f_globals["__name__"] if stack else ""
        self.obstacles.append(Obstacle(kind, place, detail, owners, module_name))

    def _keep_a_loop(self, rounds: int, only_comprehensions: bool = False) -> bool:
        """Has the next trace keep the innermost loop that is being written out here."""
        for place in () if self.obstacles else model_places()[::-1]:
            for site, count in sorted(self.written_out.items(), key=lambda one: -one[0].line):
                fits = count >= rounds and not (only_comprehensions and site.round)
                if fits and site.key not in self.plan.kept and site.spans_line_of(place):
                    self.plan.kept[site.key] = True
                    return True
        return False

    def cannot_join(self, visit: Visit, reason: str) -> None:
        if (visit.empty_side is None and self._keep_a_loop(_MANY_ROUNDS)) or self.plan.widen(visit):
            return
        if visit.empty_side is None or visit.site.key in self.plan.dropped:
            self.add(visit.site.obstacle, reason, visit.place)
        else:
            self.plan.give_up([visit.site.key])

    def start_over(self, visit: Visit, reason: str) -> None:
        """As `cannot_join`. Returns only where there is no other way, to look for more."""
        self.cannot_join(visit, reason)
        if not self.obstacles:
            raise TraceAgain

    def raised_on_a_side(self, error: Exception, visit: Visit) -> None:
        """If the model would catch it, both sides must take in the handler."""
        if self.catches(type(error)):
            is_mended = self.unexplained(error) is None or self.plan.split(visit, visit.outward)
            if is_mended and not self.obstacles:
                raise TraceAgain from None
            self.add("caught", "one side of this branch", visit.place)

    def refuse_lost_branches(self) -> None:
        """A dropped side that branches again is several cases, which no eager run stands for."""
        for key, place in self.plan.met.items() if self.plan.dropped else ():
            if key not in self.met:
                self.add(
                    "branch", "only a side for no rows leads here, and it cannot be kept", place
                )

    def may_raise(self, what: str, *kinds: type[BaseException]) -> None:
        """The model may raise one of `kinds` here, on some images. A graph cannot catch it."""
        if self.catches(*kinds):
            self.add("caught", what)

    def catches(self, *kinds: type[BaseException]) -> bool:
        return any(issubclass(kind, caught()) for caught in self.handlers for kind in kinds)

    def unexplained(self, error: Exception) -> Exception | None:
        """None if the model read a variable to which the sides of a branch gave no joint value."""
        quoted = re.search(r"'(\w+)'", str(error)) if isinstance(error, NameError) else None
        for name, visit, reason in self.unset[::-1]:
            if quoted is not None and quoted[1] == name:
                self.cannot_join(visit, f"`{name}` is {reason}")
                return None
        return error

    def modules_to_convert(self) -> set[str]:
        return {one.module_name for one in self.obstacles if one.kind in _CONVERTIBLE} - {""}


class _Thread(threading.local):
    findings: Findings | None = None


_thread = _Thread()


def findings_now() -> Findings | None:
    """None unless this thread is tracing a model."""
    return _thread.findings


@contextmanager
def collecting(findings: Findings) -> Iterator[None]:
    outer, _thread.findings = _thread.findings, findings
    try:
        yield
    finally:
        _thread.findings = outer
