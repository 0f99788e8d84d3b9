"""Runs one case on both sides: every slot of a batch, by every route."""

import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from d2trace.capture.threshold import threshold_moved
from d2trace.errors import InputError, VerificationError
from d2trace.manifest import Manifest
from d2trace.runtime.detections import Detections
from d2trace.signature import Signature
from d2trace.tracing.source import own_place
from d2trace.tracing.watch import sides_taken
from d2trace.verify.branches import (
    NO_DETECTIONS,
    NO_SEGMENTS,
    ONE_DETECTION,
    Seen,
    sides_in_stand_ins,
)
from d2trace.verify.candidates import Route, routes_to
from d2trace.verify.cases import Case, Mismatch, Trial
from d2trace.verify.judges import judge_for
from d2trace.verify.reference import Expected, Reference
from d2trace.verify.scenes import companions

_LARGE = 500_000  # pixels that the network sees


class Refused(Exception):
    """The case cannot be run, and that is no fault of the export. The text says why."""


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

    def seen(self, case: Case, expected: Expected, stand_ins: bool = True) -> Seen:
        has_result = bool(len(expected)) or not self.signature.names("detection")
        results = {NO_DETECTIONS: not has_result, NO_SEGMENTS: not expected.segments}
        results[ONE_DETECTION] = len(expected) == 1
        sides = {*expected.sides, *filter(results.get, results)}
        if stand_ins:
            sides |= sides_in_stand_ins(
                self.branches, self.eager, lambda: self.expected(case).sides
            )
        return Seen(frozenset(sides), has_result)

    @property
    def eager(self) -> nn.Module:
        return self.reference.model

    def observe(self, case: Case, stand_ins: bool) -> Seen:
        expected = self.expected(case)
        if not all(np.isfinite(output).all() for output in expected.outputs.values()):
            raise Refused("the model gives NaN or infinity")
        return self.seen(case, expected, stand_ins)

    def compare(self, case: Case, folder: Path, manifest: Manifest) -> None:
        """With another file than the one that `routes` open."""
        bench = Bench(self.reference, self.signature, self.batch, routes_to(folder, manifest))
        judge = judge_for(manifest)
        try:
            for trial in bench.trials(case):
                judge.weigh(trial)
                if bool(len(trial.found)) != bool(len(trial.expected)):  # a lossy judge allows it
                    raise VerificationError(f"the export and the model differ on {trial.where}")
        except Refused as refusal:
            raise VerificationError(str(refusal)) from refusal

    def first_route(self) -> Route:
        """As `routes[0]`, but it opens nothing again that is open."""
        route = self.routes[0]

        def open_(score_threshold: float | None) -> Any:
            if score_threshold is None and route.name in self._as_saved:
                return self._as_saved[route.name]
            return route.open(score_threshold=score_threshold)

        return Route(route.name, open_)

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
        others = [route for route in self.routes[1:] if route.every_case or not brief]
        for route in [*self.routes[:1], *others]:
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
                    lambda: self.trials(case.with_grain(self.reference.info.rule.grey_level)),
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
