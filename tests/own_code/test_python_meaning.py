"""What Python does with a size, a count or a flag is in the graph, or is refused with its line.

The graphs are not verified here: capture alone must be right.
"""

import logging
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

import d2trace
from tests.own_code.following import counts_traced
from tests.own_code.models import Spots, built

SHARED = {"gain": 1.0}


def scaled(found, factor):
    found.scores = found.scores * factor
    return found


class NoneThenAFallback(Spots):
    def finish(self, found, one):
        chosen, sure = None, found.scores > 0.98
        if sure.any():
            chosen = found[sure]
        if chosen is None:
            chosen = found[:5]
        return chosen


class FlagByIdentity(Spots):
    def finish(self, found, one):
        flag = len(found) > 10
        return scaled(found, 0.5 if flag is True else 0.9 if flag is False else 0.1)


class FlagsAsNumbers(Spots):
    def finish(self, found, one):
        votes = bool(len(found) > 3) + bool((found.scores > 0.9).any()) - (one["width"] > 70)
        return scaled(found, 0.25 + votes / 8)


class NegativeNumbers(Spots):
    def finish(self, found, one):
        spare = 20 - len(found) - one["width"]
        return scaled(found, 0.5 + (spare // 7 + spare % 5 + int(spare / 3)) / 200)


class Squeezes(Spots):
    def finish(self, found, one):
        return scaled(found, 0.5 + found.scores[:, None].squeeze().dim() / 4)  # refused


class CatchesItsOwnRaise(Spots):
    def finish(self, found, one):
        try:
            if len(found) > 10:
                raise LookupError
            factor = 0.9
        except LookupError:
            factor = 0.5
        return scaled(found, factor)


class Slotted:
    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 1.0


@dataclass
class Record:
    gain: float = 1.0


class WritesToObjects(Spots):
    def finish(self, found, one):
        notes = [SimpleNamespace(gain=1.0), Slotted(), Record()]
        if len(found) > 10:
            for note in notes:
                note.gain = 0.9
        return scaled(found, notes[0].gain * notes[1].gain * notes[2].gain)


class WritesToAGlobal(Spots):
    def finish(self, found, one):
        SHARED["gain"] = 1.0
        if len(found) > 10:
            SHARED["gain"] = 0.5
        return scaled(found, SHARED["gain"])


class LogsItsSize(Spots):
    def finish(self, found, one):
        logging.getLogger(__name__).debug(f"{one['width']} wide, {len(found)} found")
        return found


class SizeInAKey(Spots):
    def finish(self, found, one):
        return scaled(found, {"64x48": 0.5}.get(f"{one['width']}x{one['height']}", 1))  # refused


class SizeIsHashed(Spots):
    def finish(self, found, one):
        return scaled(found, {64: 0.5}.get(one["width"], 1))  # refused


class RemembersACrowd(Spots):
    def __init__(self):
        super().__init__()
        self.gain = 1.0

    def finish(self, found, one):
        found = scaled(found, self.gain)
        if len(found) > 1000:
            self.gain = 0.5
        return found  # refused


FOLLOWED = [NoneThenAFallback, FlagByIdentity, FlagsAsNumbers, NegativeNumbers, WritesToObjects]
FOLLOWED += [WritesToAGlobal, LogsItsSize, CatchesItsOwnRaise]


@pytest.mark.parametrize("cls", FOLLOWED)
def test_the_graph_does_what_python_does(cls):
    assert sum(counts_traced(built(cls), [0, 1, 2, 5, 11, 40], [(48, 64), (56, 80)])) > 10


@pytest.mark.parametrize("cls", [SizeInAKey, SizeIsHashed, RemembersACrowd, Squeezes])
def test_what_no_graph_can_hold_is_refused_with_its_line(cls):
    with pytest.raises(d2trace.TraceError, match=r"test_python_meaning.py:\d+\n.*# refused"):
        d2trace.trace(built(cls))


def test_no_symbol_stays_in_a_global():
    d2trace.trace(built(WritesToAGlobal))
    assert type(SHARED["gain"]) is float
