"""A choice of classes and a threshold for each, applied to what the model finds."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.manifest import Manifest
from d2trace.runtime.detections import Detections
from d2trace.signature import Signature

# A class is given by its name or its index. One text may hold several, with commas.
Classes = str | Collection[str | int]
Threshold = float | Mapping[Any, float]


@dataclass(frozen=True)
class ClassChoice:
    """The model runs at `threshold`, or at its own for None. `floors` has the classes that need a
    higher score, and `usual` the score for all others. `kept` is None for all classes."""

    threshold: float | None
    kept: list[int] | None = None
    floors: Mapping[int, float] | None = None
    usual: float = -np.inf

    @classmethod
    def of(
        cls, manifest: Manifest, threshold: Threshold | None, classes: Classes | None
    ) -> "ClassChoice":
        names, kept = manifest.labels.class_names, None
        if classes is not None or isinstance(threshold, Mapping):
            _check_model(manifest)
        if classes is not None:
            listed = _split(classes, names) if isinstance(classes, str) else classes
            if not (kept := [index for one in listed for index in _indices(one, names)]):
                raise InputError("no class was chosen\n  Name some, or leave the option out.")
        if not isinstance(threshold, Mapping):
            return cls(None if threshold is None else _checked(threshold), kept)

        floors: dict[int, float] = {}
        for key, value in threshold.items():
            for index in _indices(key, names):
                if floors.setdefault(index, _checked(value)) != value:
                    raise InputError(f"class {key} has two score thresholds\n  Give it one.")
        stored = manifest.thresholds
        usual = stored.get("score", stored.get("fixed_score", -np.inf))
        wanted = kept or [*range(len(names))] or [*floors, -1]  # -1 for those of unknown number
        lowest = min(floors.get(index, usual) for index in wanted)
        if "score" not in stored:  # only a lower one than the file has would need it changed
            return cls(lowest if lowest < usual else None, kept, floors)
        floors = {index: -np.inf if floor == lowest else floor for index, floor in floors.items()}
        return cls(lowest, kept, floors, usual if usual > lowest else -np.inf)

    def __call__(self, found: Detections) -> Detections:
        if self.kept is None and self.floors is None:
            return found
        floors = [(self.floors or {}).get(label, self.usual) for label in found.classes.tolist()]
        passing = found.scores > np.array(floors, found.scores.dtype)
        return found[passing if self.kept is None else passing & np.isin(found.classes, self.kept)]


def _checked(threshold: Any) -> float:
    if not (isinstance(threshold, Real) and 0 <= float(threshold) <= 1):
        raise InputError(f"the score threshold must be from 0 to 1, not {threshold!r}")
    return float(threshold)


def _check_model(manifest: Manifest) -> None:
    kinds = {spec.kind for spec in Signature.of(manifest).outputs}
    if manifest.part is not None or "class" not in kinds or "label map" in kinds:
        cause = "its label maps would still show the others"
        raise InputError(
            "classes are chosen among detections, and "
            + (cause if {"class", "label map"} <= kinds else "this artifact gives none")
            + "\n  Leave out --classes, and give at most one score threshold."
        )


def _split(text: str, names: list[str]) -> Iterator[str]:
    """A name may have commas of its own."""
    pieces = text.split(",")
    while pieces:
        whole = (n for n in range(len(pieces), 1, -1) if ",".join(pieces[:n]).strip() in names)
        count = next(whole, 1)
        yield ",".join(pieces[:count]).strip()
        del pieces[:count]


def _indices(key: Any, names: list[str]) -> list[int]:
    """Digits in a text are an index only where no class has a number for its name."""
    if isinstance(key, str) and key in names:
        return [index for index, name in enumerate(names) if name == key]
    is_index = isinstance(key, str) and key.isdecimal() and not any(map(str.isdecimal, names))
    if (is_index or isinstance(key, Integral)) and 0 <= int(key) < (len(names) or np.inf):
        return [int(key)]
    advice = "Its classes have no names: give their numbers, from 0."
    if names:
        spelled = {name.casefold(): name for name in names}
        near = difflib.get_close_matches(str(key).casefold(), spelled, n=1)
        listing = f"It has: {', '.join(names[:20])}{', ...' * (len(names) > 20)}"
        advice = f"Did you mean {spelled[near[0]]}?" if near else listing
    raise InputError(f"the model has no class {key!r}\n  {advice}")
