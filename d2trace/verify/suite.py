"""Runs a candidate beside the reference on every verification image, and writes the report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from d2trace.capture.working_copy import set_threshold
from d2trace.errors import D2TraceError, VerificationError
from d2trace.manifest import Manifest
from d2trace.runtime.detections import Detections
from d2trace.verify.agreement import losses
from d2trace.verify.compare import Verdict, compare
from d2trace.verify.reference import Expected, Reference
from d2trace.verify.scenes import drawn_proposals, resized, scenes

DEFAULT_MAX_LOSS = 0.15
_MORE_SAMPLES = "Pass --sample-image with a picture in which the model finds something."

Candidate = Callable[[np.ndarray, np.ndarray | None], Detections]


class Mismatch(VerificationError):
    """Carries the failing case, so that the caller can find out which stage brought it in."""

    case: "Case"


@dataclass
class Case:
    name: str
    image: np.ndarray
    threshold: float | None = None  # in place of the model's own, on both sides


class Suite:
    """`reference.model` must be a working copy: its threshold is moved for some cases."""

    def __init__(
        self, reference: Reference, manifest: Manifest, progress: Callable[[str], None]
    ) -> None:
        self.reference, self.manifest, self.progress = reference, manifest, progress
        self.row_names = [spec.name for spec in manifest.outputs if spec.per == "detection"]
        self.notes = list(reference.info.reference_notes)

    def run(
        self,
        open_candidate: Callable[[float | None], Candidate],
        samples: dict[str, np.ndarray],
        max_loss: float | None = None,
    ) -> dict[str, Any]:
        """`open_candidate(threshold)` loads the file. Raises unless the comparison passes."""
        if self.manifest.precision == "fp32":
            report = self._exact(open_candidate, samples)
        else:
            limit = DEFAULT_MAX_LOSS if max_loss is None else max_loss
            report = self._lossy(open_candidate, samples, limit)
        return {"passed": True, "reference": "eager detectron2", **report, "notes": self.notes}

    def check(self, candidate: Candidate, case: Case) -> Verdict | None:
        """None if detectron2 itself refuses the image."""
        thresholds = dict(self.manifest.thresholds)
        if case.threshold is not None:
            thresholds["score"] = case.threshold
        try:
            expected = self._expected(case)
        except ValueError as error:
            self.notes.append(f"detectron2 itself refuses the {case.name} image: {error}")
            return None
        found = self._found(candidate, case)
        verdict = compare(
            expected, found, self.row_names, thresholds, partial(self._expected, case)
        )
        if verdict.problem:
            height, width = case.image.shape[:2]
            mismatch = Mismatch(
                "the export does not find what detectron2 finds\n"
                f"  on {case.name} ({height}x{width}): {verdict.problem}"
            )
            mismatch.case = case
            raise mismatch
        return verdict

    def _exact(
        self, open_candidate: Callable[[float | None], Candidate], samples: dict[str, np.ndarray]
    ) -> dict[str, Any]:
        images = self._scenes(samples)
        results: list[tuple[Case, Verdict]] = []

        as_saved = open_candidate(None)

        def check_all(threshold: float | None, named: dict[str, np.ndarray]) -> None:
            candidate = as_saved if threshold is None else open_candidate(threshold)
            for name, image in named.items():
                self.progress(f"verifying on {name} ({image.shape[0]}x{image.shape[1]})")
                case = Case(name, image, threshold)
                if verdict := self.check(candidate, case):
                    results.append((case, verdict))

        def compared() -> int:
            return sum(len(verdict.matching.pairs) for _, verdict in results)

        check_all(None, images)
        if not results:
            raise VerificationError(f"{self.notes[-1]}\n  {_MORE_SAMPLES}")
        adjustable = "score" in self.manifest.thresholds
        smallest = min((case.image for case, _ in results), key=np.size)
        if self.row_names and not compared():
            if adjustable:
                self.notes.append(
                    "the model found nothing in any image, so its best candidates were compared "
                    "before the score threshold"
                )
                check_all(0.0, {f"{name}, no threshold": images[name] for name in list(images)[:2]})
            if not compared():
                raise VerificationError(
                    f"the model finds nothing in any image, so nothing is proven\n  {_MORE_SAMPLES}"
                )
        if self.row_names and all(v.matching.pairs or v.flips for _, v in results):
            blank = np.zeros_like(smallest)
            if adjustable:
                check_all(1.0, {"no detections": smallest})
            elif not len(self._expected(Case("blank", blank))):
                check_all(None, {"blank": blank})
            else:
                self.notes.append("no case without detections: the model always returns some")

        matchings = [verdict.matching for _, verdict in results]
        report = {
            "images": [
                {
                    "name": c.name,
                    "size": list(c.image.shape[:2]),
                    "detections": len(v.matching.pairs),
                }
                for c, v in results
            ],
            "detections": compared(),
            "threshold_flips": sum(verdict.flips for _, verdict in results),
            "tied_pixels": sum(m.tied_pixels for m in matchings),
        }
        if self.row_names:
            report["box_error"] = max(m.box_error for m in matchings)
            report["score_error"] = max(m.score_error for m in matchings)
        if {"masks", "mask_probs"} & set(self.row_names):
            report["mask_iou"] = min(m.mask_iou for m in matchings)
        return report

    def _lossy(
        self,
        open_candidate: Callable[[float | None], Candidate],
        samples: dict[str, np.ndarray],
        limit: float,
    ) -> dict[str, Any]:
        static = self.manifest.static
        images = {name: resized(one, static) if static else one for name, one in samples.items()}
        images = images or self._scenes({})
        candidate = open_candidate(None)
        self.progress(f"measuring agreement on {len(images)} images")
        cases = (Case(name, image) for name, image in images.items())
        loss, count = losses((self._expected(case), self._found(candidate, case)) for case in cases)
        if not loss:
            raise VerificationError(
                f"the model finds nothing in any image, so nothing is proven\n  {_MORE_SAMPLES}"
            )
        worst = max(loss, key=loss.__getitem__)
        if loss[worst] > limit:
            raise VerificationError(
                f"{self.manifest.precision} loses too much in {worst}: {loss[worst]:.3f} "
                f"(limit {limit})\n  Use fp32, or pass --max-loss {loss[worst] + 0.005:.2f}."
            )
        listed = [{"name": name, "size": list(one.shape[:2])} for name, one in images.items()]
        return {"images": listed, "detections": count, "loss": loss, "max_loss": limit}

    def _scenes(self, samples: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        trained = not self.manifest.source.get("random_weights")
        return scenes(samples, self.manifest.static, use_photo=trained)

    def _proposals(self, case: Case) -> np.ndarray | None:
        return None if self.reference.info.proposal_limit is None else drawn_proposals(case.image)

    def _expected(self, case: Case, jitter: tuple[int, float] | None = None) -> Expected:
        with self._threshold(case.threshold):
            return self.reference(case.image, self._proposals(case), jitter)

    def _found(self, candidate: Candidate, case: Case) -> Detections:
        try:
            return candidate(case.image, self._proposals(case))
        except D2TraceError:
            raise
        except Exception as error:  # each runtime has its own exception classes
            mismatch = Mismatch(f"the export fails to run on {case.name}\n  {str(error).strip()}")
            mismatch.case = case
            raise mismatch from error

    @contextmanager
    def _threshold(self, threshold: float | None) -> Iterator[None]:
        if threshold is not None:
            set_threshold(self.reference.model, threshold)
        try:
            yield
        finally:
            if threshold is not None:
                set_threshold(self.reference.model, self.manifest.thresholds["score"])
