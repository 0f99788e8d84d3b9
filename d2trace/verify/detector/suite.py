"""Holds the artifact of a whole model to eager detectron2, on images."""

import copy
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NoReturn

import numpy as np

from d2trace.capture.own_code.watch import sides_taken
from d2trace.capture.threshold.constant import threshold_moved
from d2trace.errors import VerificationError
from d2trace.manifest import Manifest
from d2trace.models.scenes import resized
from d2trace.runtime.detections import Detections
from d2trace.signature import Signature, as_keywords
from d2trace.tracing.source import own_place
from d2trace.verify.branches.account import NO_DETECTIONS, NO_SEGMENTS, ONE_DETECTION, Seen
from d2trace.verify.branches.stand_ins import sides_in_stand_ins
from d2trace.verify.cases import Case, Jitter
from d2trace.verify.detector.reference import Reference
from d2trace.verify.detector.search import CaseSearch
from d2trace.verify.driver import Refused, Suite, Verifier
from d2trace.verify.expected import Expected
from d2trace.verify.scenes import companions


class DetectorSuite(Suite):
    """`reference.model` must be a working copy: its threshold is moved for some cases."""

    def __init__(
        self, manifest: Manifest, reference: Reference, samples: dict[str, np.ndarray]
    ) -> None:
        super().__init__(manifest)
        self.reference, self.samples = reference, samples
        self.signature = Signature.of(manifest, reference.info.examples)
        self.reference_name = reference.name
        self.eager, self.notes = reference.model, reference.info.reference_notes

    def choose(self, verifier: Verifier) -> None:
        CaseSearch(verifier, self.signature, self.reference.info.rule.at_depth).run(self.samples)

    def expected(self, case: Case, jitter: Jitter | None = None) -> Expected:
        side_inputs = self._side_inputs(case)
        with threshold_moved(self.eager, case.threshold), sides_taken(self.manifest.branches) as on:
            expected = self.reference(case.image, jitter=jitter, **side_inputs)
        expected.sides = frozenset(on)
        return expected

    def found(self, predictor: Any, slots: Sequence[Case]) -> list[Detections]:
        if self.manifest.batch:
            return predictor.batch([one.image for one in slots], **self._side_inputs(slots[0]))
        return [predictor(slots[0].image, **self._side_inputs(slots[0]))]

    def _side_inputs(self, case: Case) -> dict[str, Any]:
        return as_keywords(case.inputs or self.signature.side_examples(case.image))

    def slots(self, case: Case) -> list[Case]:
        images = companions(case.image, self.manifest.batch or 1)
        return [Case(case.name, image, case.threshold, inputs=case.inputs) for image in images]

    def with_grain(self, case: Case) -> Case:
        return case.with_grain(self.reference.info.rule.grey_level)

    def squared(self, case: Case, side: int) -> tuple[Suite, Case]:
        reference = copy.copy(self.reference)
        reference.info = reference.info.for_squares(side)
        manifest = replace(self.manifest, preprocessing=asdict(reference.info.rule))
        case = Case(case.name, resized(case.image, (side, side)), case.threshold)
        return DetectorSuite(manifest, reference, self.samples), case

    def seen(self, case: Case, expected: Expected, stand_ins: bool = True) -> Seen:
        has_result = bool(len(expected)) or not self.signature.names("detection")
        results = {NO_DETECTIONS: not has_result, NO_SEGMENTS: not expected.segments}
        results[ONE_DETECTION] = len(expected) == 1
        sides = {*expected.sides, *filter(results.get, results)}
        if stand_ins:
            branches = self.manifest.branches
            sides |= sides_in_stand_ins(branches, self.eager, lambda: self.expected(case).sides)
        return Seen(frozenset(sides), has_result)

    def is_comparable(self, expected: Expected) -> bool:
        return all(np.isfinite(output).all() for output in expected.outputs.values())

    def explain(self, case: Case, error: Exception, export_fails: Callable[[], bool]) -> NoReturn:
        frames = list(traceback.walk_tb(error.__traceback__))
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raiser = frames[-1][0].f_globals.get("__name__", "").partition(".")[0]
        if raiser == "detectron2" and isinstance(error, (ValueError, AssertionError)):
            raise Refused(f"detectron2 itself refuses {case}: {reason}") from error
        if export_fails():
            raise Refused(f"the model and the export both refuse {case}: {reason}") from error
        lines = [f"the model itself fails on {case}, where the export gives a result"]
        lines += [str(at)] if (at := own_place(error)) else []
        advice = "Make the model handle that input, or check for it with d2trace.assert_fx_safe."
        raise VerificationError("\n".join([*lines, f"  {reason}", f"  {advice}"])) from error
