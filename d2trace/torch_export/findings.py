"""What one trace learns about the model's code: its branches, and what stands in the way."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from d2trace.torch_export.noise import Noise
from d2trace.tracing.source import Place, model_places, own_place

_CONVERTIBLE = ("truth", "number", "count")


class TraceAgain(BaseException):
    """The next trace will do better. Not an Exception, which the model's code might catch."""


@dataclass(frozen=True)
class Obstacle:
    kind: str  # a key of capture/explain.py's table
    place: Place | None
    detail: str = ""
    owners: tuple[Any, ...] = ()  # each `self` on the stack, innermost last
    module_name: str = ""  # where converting the code may help


@dataclass
class Findings:
    one_sided: set[Any] = field(default_factory=set)  # branches whose empty side is left out
    branches: dict[Any, dict[str, Any]] = field(default_factory=dict)
    obstacles: list[Obstacle] = field(default_factory=list)
    unset: dict[str, tuple[Any, Place, bool | None, str]] = field(default_factory=dict)
    several_cases: set[tuple[Any, bool]] = field(default_factory=set)  # sides that branch again
    noise: Noise = field(default_factory=Noise)

    def add(self, kind: str, detail: str = "", place: Place | None = None) -> None:
        """Note an obstacle at the model's current line. The caller goes on with a guess."""
        stack, place = model_places(), place or own_place()
        owners = tuple(at.frame.f_locals.get("self") for at in stack)
        module_name = stack[-1].frame.f_globals["__name__"] if stack else ""
        self.obstacles.append(Obstacle(kind, place, detail, owners, module_name))

    def cannot_join(self, site: Any, place: Place, empty_side: bool | None, reason: str) -> None:
        if empty_side is None:
            self.add("branch", reason, place)
        else:
            self.one_sided.add(site)

    def unexplained(self, error: Exception) -> Exception | None:
        """None if the model read a variable to which the sides of a branch gave no joint value."""
        quoted = re.search(r"'(\w+)'", str(error)) if isinstance(error, NameError) else None
        if quoted is None or quoted[1] not in self.unset:
            return error
        site, place, empty_side, reason = self.unset[quoted[1]]
        self.cannot_join(site, place, empty_side, f"`{quoted[1]}` is {reason}")
        return None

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
