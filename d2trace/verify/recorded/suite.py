"""Holds an artifact to the results that were recorded when it was exported."""

from collections.abc import Sequence
from typing import Any

from d2trace.manifest import Manifest
from d2trace.runtime.detections import Detections
from d2trace.signature import as_keywords
from d2trace.verify.cases import Case, Jitter
from d2trace.verify.driver import Suite, Verifier
from d2trace.verify.expected import Expected
from d2trace.verify.recorded.file import Scene


class RecordedSuite(Suite):
    """In a batch, each scene fills every slot."""

    reference_name = "the recorded results"

    def __init__(self, manifest: Manifest, scenes: Sequence[Scene]) -> None:
        super().__init__(manifest)
        self.scenes = {Case(one.name, one.image, one.threshold): one for one in scenes}

    def choose(self, verifier: Verifier) -> None:
        for case in self.scenes:
            verifier.check(case)

    def expected(self, case: Case, jitter: Jitter | None = None) -> Expected:
        return self.scenes[case].rerun(jitter)

    def found(self, predictor: Any, slots: Sequence[Case]) -> list[Detections]:
        side_inputs = as_keywords(self.scenes[slots[0]].side_inputs)
        if self.manifest.batch:
            return predictor.batch([one.image for one in slots], **side_inputs)
        return [predictor(slots[0].image, **side_inputs)]
