"""The small changes that make a twin of a model: in its eager code, and for its export."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from d2trace.capture.own_code.branches.heap import has_own_attributes
from d2trace.capture.own_code.edits import Number, Switches
from d2trace.manifest import Side, Test
from d2trace.settings import ExportSettings
from d2trace.verify.branches.account import Branches, test_of

_THRESHOLD = re.compile(r"thr|_th(_|$)|conf|min_score|cutoff", re.IGNORECASE)


@dataclass(frozen=True)
class Twin:
    forced: frozenset[Side] = frozenset()
    numbers: frozenset[Number] = frozenset()
    thresholds: frozenset[tuple[str, float]] = frozenset()  # attributes, by name
    square: int = 0  # the side of the square that its images are, and that it does not resize

    def __str__(self) -> str:
        changes = ["its test overridden"] * bool(self.forced)
        changes += [f"`{text}` at {value}" for *_, text, value in sorted(self.numbers)]
        changes += [f"`{name}` at {value:.4g}" for name, value in sorted(self.thresholds)]
        changes += [f"images of {self.square}x{self.square}"] * bool(self.square)
        return " and ".join(changes)


class Changer:
    """The model's code stays recompiled between twins, until `close`."""

    def __init__(self, branches: Branches) -> None:
        self.branches, self.switches, self._wiring = branches, Switches(), ExitStack()
        self._wired_for: list[frozenset[Number]] = []  # empty while the code is as it was

    def reached(self, twin: Twin) -> set[Side]:
        """The forced sides that its last run took. Python 3.10 cannot be watched within a line."""
        return {side for side in twin.forced if self._test(side) in self.switches.reached}

    def settings_for(self, twin: Twin, settings: ExportSettings) -> ExportSettings:
        settings = replace(
            settings,
            score_threshold=None,
            forced=tuple(self._truths(twin).items()),
            numbers=twin.numbers,
            square=twin.square,
        )
        if settings.quantized:
            return settings
        return replace(settings, precision="fp32", calibrate=None, max_loss=None)  # a finer check

    def _test(self, side: Side) -> Test:
        return test_of(self.branches[side[0]])

    def _truths(self, twin: Twin) -> dict[Test, bool]:
        """What follows an `or` runs where its test is false."""
        return {
            self._test(side): side[1] != (self.branches[side[0]]["handling"] == "or")
            for side in twin.forced
        }

    @contextmanager
    def applied(self, twin: Twin, model: nn.Module) -> Iterator[None]:
        if (twin.forced or twin.numbers or self._wired_for) and self._wired_for != [twin.numbers]:
            self.close()
            tests = set(map(test_of, self.branches))
            self._wiring.enter_context(self.switches.installed(tests, twin.numbers))
            self._wired_for = [twin.numbers]
        self.switches.truths, self.switches.reached = self._truths(twin), set()
        with thresholds_set(model, twin):
            yield

    def close(self) -> None:
        self._wiring.close()
        self._wired_for = []


def threshold_names(model: nn.Module) -> list[str]:
    return list(dict.fromkeys(name for _, name in _thresholds(model)))


def _thresholds(model: nn.Module) -> Iterator[tuple[Any, str]]:
    for module in model.modules():
        for holder in (module, *filter(has_own_attributes, vars(module).values())):
            for name, value in vars(holder).items():
                if isinstance(value, float) and 0 <= value < 1 and _THRESHOLD.search(name):
                    yield holder, name


@contextmanager
def thresholds_set(model: nn.Module, twin: Twin) -> Iterator[None]:
    values = dict(twin.thresholds)
    before = [(vars(h), name, vars(h)[name]) for h, name in _thresholds(model) if name in values]
    for space, name, _ in before:
        space[name] = values[name]
    try:
        yield
    finally:
        for space, name, value in before:
            space[name] = value
