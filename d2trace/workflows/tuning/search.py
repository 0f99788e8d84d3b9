"""Which shortcuts to try, and in what order."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from d2trace.models.info import InputRule
from d2trace.models.shortcuts import Shortcuts, proposals_of, short_side, spare_levels

_SCALES = (0.8, 0.6, 0.5, 0.4, 0.3, 0.24, 0.2)
_PROPOSALS = (500, 300, 200, 100, 50, 25)
_SMALLEST_SIDE = 64
_PATIENCE = 2  # failures in a row that end a setting's descent; one may be chance


def steps_for(model: Any, rule: InputRule) -> dict[str, list[int]]:
    """By field of `Shortcuts`: its values, from the mildest to the boldest."""
    sizes = dict.fromkeys(round(short_side(rule) * scale / 16) * 16 for scale in _SCALES)
    return {
        "size": [size for size in sizes if _SMALLEST_SIDE <= size < short_side(rule)],
        "proposals": [count for count in _PROPOSALS if count < proposals_of(model)],
        "dropped_levels": list(range(1, spare_levels(model) + 1)),
    }


def descend(
    steps: dict[str, list[int]], fits: Callable[[Shortcuts], bool], has_time: Callable[[], bool]
) -> Shortcuts:
    """Takes one step in each setting in turn, and keeps those that fit the budget.

    Every step that is kept makes the later trials quicker, so it first tries a leap over the
    mildest, which are the slowest to try. It keeps the levels, as most models need them.
    """
    best, left = Shortcuts(), {name: list(values) for name, values in steps.items()}
    leaps = {name: (len(values) + 1) // 3 for name, values in left.items()} | {"dropped_levels": 0}
    leap = Shortcuts(**{name: left[name][count - 1] for name, count in leaps.items() if count})
    if leap != best and has_time() and fits(leap):
        best, left = leap, {name: values[leaps[name] :] for name, values in left.items()}
    failures = dict.fromkeys(steps, 0)
    while names := [name for name in left if left[name] and failures[name] < _PATIENCE]:
        for name in names:
            if not has_time():
                return best
            candidate = replace(best, **{name: left[name].pop(0)})
            if fits(candidate):
                best, failures[name] = candidate, 0
            else:
                failures[name] += 1
    return best
