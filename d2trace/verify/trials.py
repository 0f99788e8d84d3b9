"""Runs one case on both sides: every slot of a batch, by every route."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from d2trace.capture.threshold import threshold_moved
from d2trace.errors import InputError, VerificationError
from d2trace.runtime.detections import Detections
from d2trace.signature import Signature
from d2trace.tracing.source import own_place
from d2trace.tracing.watch import sides_taken
from d2trace.verify.candidates import Route
from d2trace.verify.reference import Expected, Reference
from d2trace.verify.scenes import companions

_LARGE = 500_000  # pixels that the network sees


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    image: np.ndarray
    threshold: float | None = None  # in place of the model's own, on both sides
    only_for_its_size: bool = False  # then one route will do, if it is large: all share the graph

    def __str__(self) -> str:
        return "{} ({}x{})".format(self.name, *self.image.shape[:2])


class Mismatch(VerificationError):
    """Carries the failing case, so that the caller can find out which stage brought it in."""

    def __init__(self, message: str, case: Case) -> None:
        super().__init__(message)
        self.case = case

    def __reduce__(self) -> tuple[Any, ...]:
        return VerificationError, self.args


class Refused(Exception):
    """The case cannot be run, and that is no fault of the export. The text says why."""


@dataclass(frozen=True, eq=False)
class Trial:
    """One image's two results. `rerun(jitter)` runs the reference again, with noise."""

    case: Case
    slot: int
    route: str
    where: str
    expected: Expected
    found: Detections
    rerun: Callable[[tuple[int, float]], Expected]


class Bench:
    """`reference.model` must be a working copy: its threshold is moved for some cases."""

    def __init__(
        self, reference: Reference, signature: Signature, batch: int | None, routes: Sequence[Route]
    ) -> None:
        self.reference, self.signature = reference, signature
        self.batch, self.routes = batch, routes
        self.branches: Sequence[dict[str, Any]] = ()  # to watch in the reference
        self._as_saved: dict[str, Any] = {}

    def expected(self, case: Case, jitter: tuple[int, float] | None = None) -> Expected:
        side_inputs = self.signature.side_examples(case.image)
        with (
            threshold_moved(self.reference.model, case.threshold),
            sides_taken(self.branches) as taken,
        ):
            expected = self.reference(case.image, jitter=jitter, **side_inputs)
        expected.sides = frozenset(taken)
        return expected

    def trials(self, case: Case, known: Expected | None = None) -> Iterator[Trial]:
        """`known` is the reference's result for the case's own image, if it has been run."""
        images = companions(case.image, self.batch or 1)
        slots = [Case(case.name, image, case.threshold) for image in images]
        try:
            wanted = [self.expected(slots[0]) if known is None else known]
            wanted += map(self.expected, slots[1:])
        except VerificationError:
            raise
        except Exception as error:
            raise self._explained(case, images, error) from error
        brief = case.only_for_its_size and wanted[0].network_pixels > _LARGE
        for route in self.routes[:1] if brief else self.routes:
            for slot, found in enumerate(self._run(route, case, images)):
                where = f"{case}" + (f", as image {slot + 1} of the batch" if self.batch else "")
                if case.threshold is not None:
                    where += f", at a score threshold of {case.threshold:.3g}"
                where += f", run by {route.name}" if len(self.routes) > 1 else ""
                yield Trial(
                    case,
                    slot,
                    route.name,
                    where,
                    wanted[slot],
                    found,
                    partial(self.expected, slots[slot]),
                )

    def _run(self, route: Route, case: Case, images: list[np.ndarray]) -> list[Detections]:
        try:
            if route.name not in self._as_saved:  # kept, as later ones may share its weights
                self._as_saved[route.name] = route.open()
            candidate = self._as_saved[route.name]
            if case.threshold is not None:
                candidate = route.open(score_threshold=case.threshold)
        except InputError:
            raise
        except Exception as error:
            raise VerificationError(f"{route.name} cannot open the export\n  {error}") from error
        try:
            if self.batch:
                return candidate.batch(images)
            return [candidate(case.image, **self.signature.side_examples(case.image))]
        except Exception as error:  # each runtime has its own exception classes
            message = f"the export fails to run on {case}\n  {str(error).strip()}"
            raise Mismatch(message, case) from error

    def _explained(self, case: Case, images: list[np.ndarray], error: Exception) -> Exception:
        """What it means that the reference raised."""
        frames = list(traceback.walk_tb(error.__traceback__))
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raiser = frames[-1][0].f_globals.get("__name__", "").partition(".")[0]
        if raiser == "detectron2" and isinstance(error, (ValueError, AssertionError)):
            return Refused(f"detectron2 itself refuses {case}: {reason}")
        try:
            self._run(self.routes[0], case, images)
        except Mismatch:
            return Refused(f"the model and the export both refuse {case}: {reason}")
        lines = [f"the model itself fails on {case}, where the export gives a result"]
        lines += [str(at)] if (at := own_place(error)) else []
        advice = "Make the model handle that input, or check for it with d2trace.assert_fx_safe."
        return VerificationError("\n".join([*lines, f"  {reason}", f"  {advice}"]))
