"""Chooses the cases, has a judge weigh each, and writes the report."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from d2trace.errors import VerificationError
from d2trace.manifest import Manifest
from d2trace.signature import Signature
from d2trace.tracing.watch import Side
from d2trace.verify.branches import WITHOUT, gaps, never_empty, untaken, unusual_images
from d2trace.verify.candidates import Route
from d2trace.verify.cases import Case
from d2trace.verify.judges import judge_for
from d2trace.verify.reference import Expected, Reference
from d2trace.verify.scenes import scenes
from d2trace.verify.trials import Bench, Refused

_MORE_SAMPLES = "Pass --sample-image with a picture in which the model finds something."


class _Summary(NamedTuple):
    """Of the reference's result for a case."""

    scores: np.ndarray
    pixels: int
    segments: int


def _summary(expected: Expected) -> _Summary:
    return _Summary(expected.scores, expected.network_pixels, len(expected.segments or ()))


class Suite:
    """One verification of the artifact that `manifest` describes and `routes` open."""

    def __init__(
        self,
        reference: Reference,
        manifest: Manifest,
        routes: Sequence[Route],
        progress: Callable[[str], None],
        max_loss: float | None = None,
        force: Callable[[set[Side], np.ndarray], set[Side]] | None = None,
    ) -> None:
        self.manifest, self.progress, self.force = manifest, progress, force
        self.signature = Signature.of(manifest)
        self.bench = Bench(reference, self.signature, manifest.batch, routes)
        self.bench.branches, self.taken = manifest.branches, set[Side]()
        self.judge, self.at_depth = judge_for(manifest, max_loss), reference.info.rule.at_depth
        self.notes = list(dict.fromkeys(reference.info.reference_notes))
        self.not_covered: list[str] = []
        self.never_empty: set[Side] = set()
        self.rows: list[dict[str, Any]] = []
        self.seen: dict[Case, _Summary] = {}

    def run(self, samples: dict[str, np.ndarray]) -> dict[str, Any]:
        """Raises unless the comparison passes."""
        trained = not self.manifest.source.get("random_weights")
        images = scenes(samples, self.manifest.static, self.signature.channels, use_photo=trained)
        for name, image in images.items():
            image = self.at_depth(image)
            self._check(Case(name, image, only_for_its_size=name not in (*samples, [*images][-1])))
        if not self.seen:
            raise VerificationError(f"{self.not_covered[-1]}\n  {_MORE_SAMPLES}")
        if self.signature.names("detection"):
            if "score" in self.manifest.thresholds:
                self._move_the_threshold()
            if not any(row["detections"] for row in self.rows):
                raise VerificationError(
                    f"the model finds nothing in any image, so nothing is proven\n  {_MORE_SAMPLES}"
                )
            self._try_for_nothing("detections", lambda seen: len(seen.scores))
            self._note_the_limit()
        if "panoptic" in self.signature.names():
            if not any(seen.segments for seen in self.seen.values()):
                self.not_covered.append("the panoptic merge: no image gave a segment")
            self._try_for_nothing("segments", lambda seen: seen.segments)
        self._try_both_sides()
        self._force_the_rest()
        figures = self.judge.report()
        self.not_covered += figures.pop("not_covered", ())
        return {
            "passed": True,
            "reference": "eager detectron2",
            "routes": [route.name for route in self.bench.routes],
            "images": self.rows,
            "detections": sum(row["detections"] for row in self.rows),
            **figures,
            "notes": self.notes,
            "not_covered": self.not_covered,
        }

    def _check(self, case: Case, known: Expected | None = None) -> None:
        self.progress(f"verifying on {case}")
        compared: dict[int, int] = {}
        routes: dict[str, None] = {}
        try:
            for trial in self.bench.trials(case, known):
                count = self.judge.weigh(trial)
                self.taken |= trial.expected.sides
                compared.setdefault(trial.slot, count)
                routes[trial.route] = None
                self.seen.setdefault(case, _summary(trial.expected))
        except Refused as refusal:
            self.not_covered.append(str(refusal))
            return
        row: dict[str, Any] = {"name": case.name, "size": list(case.image.shape[:2])}
        row |= {} if case.threshold is None else {"threshold": case.threshold}
        self.rows.append({**row, "detections": sum(compared.values()), "routes": [*routes]})

    def _quickest(self, least: int = 0) -> Case | None:
        """The quickest case so far that has `least` different scores."""
        able = [case for case, seen in self.seen.items() if len(set(seen.scores)) >= least]
        return min(able, key=lambda case: self.seen[case].pixels, default=None)

    def _move_the_threshold(self) -> None:
        quickest = self._quickest()
        assert quickest is not None
        if not self._quickest(1):
            self.notes.append(
                "the model found nothing in any image, so its best candidates were compared "
                "before the score threshold"
            )
        if not self._reached_limit():
            self._check(*self._lowered(quickest.image))
        if varied := self._quickest(2):
            # In the widest gap among the middle scores, where rounding decides nothing.
            scores = np.unique(self.seen[varied].scores)
            spare = (len(scores) - 2) // 4
            scores = scores[spare : len(scores) - spare]
            gap = int(np.diff(scores).argmax())
            cut = float(np.clip(scores[gap : gap + 2].mean(), 0, 1))
            self._check(Case("a higher threshold", varied.image, cut))
        self._check(Case("no detections", quickest.image, 1.0))

    def _lowered(self, image: np.ndarray) -> tuple[Case, Expected | None]:
        """A threshold that fills the limit, but spares the export a search through every box."""
        everything = Case("the most detections", image, 0.0)
        try:
            expected = self.bench.expected(everything)
        except Exception:  # `trials` says what that means
            return everything, None
        if len(expected) != self.manifest.thresholds.get("max_detections"):
            return everything, expected
        return Case(everything.name, image, max(0.0, float(expected.scores.min()) / 2)), None

    def _try_for_nothing(self, what: str, count: Callable[[_Summary], int]) -> None:
        quickest = self._quickest()
        assert quickest is not None
        for shade in (0, 255, 128):
            if not all(map(count, self.seen.values())):
                return
            blank = Case("blank", self.at_depth(np.full(quickest.image.shape, shade, np.uint8)))
            try:
                expected = self.bench.expected(blank)
            except Exception:
                self._check(blank)
                continue
            if not count(_summary(expected)):
                return self._check(blank, expected)
        self.never_empty.add(WITHOUT[what])

    def _try_both_sides(self) -> None:
        branches, quickest = self.manifest.branches, self._quickest()
        assert quickest is not None
        largest = max(self.seen, key=lambda case: self.seen[case].pixels)
        fullest = max(self.seen, key=lambda case: len(self.seen[case].scores))
        for name, image in unusual_images(quickest.image, largest.image, fullest.image):
            if not (wanted := untaken(branches, self.taken)):
                return
            case = Case(name, self.at_depth(image))
            try:
                expected = self.bench.expected(case)
            except Exception:  # `trials` says what that means
                self._check(case)
                continue
            if expected.sides & wanted:
                self._check(case, expected)

    def _force_the_rest(self) -> None:
        branches, quickest = self.manifest.branches, self._quickest()
        assert quickest is not None
        forced: set[Side] = set()
        if missing := untaken(branches, self.taken) | self.never_empty:
            if self.force is not None:
                self.progress("trying higher thresholds, for what no image reached")
                forced = self.force(missing, quickest.image)
            elif self.manifest.verification:  # it was taken or forced at export
                branches = [{k: v for k, v in one.items() if k != "must_take"} for one in branches]
        self.not_covered += gaps(branches, self.taken, forced)
        self.not_covered += never_empty(self.never_empty, forced)

    def _reached_limit(self) -> bool:
        limit = self.manifest.thresholds.get("max_detections", -1)
        return any(len(seen.scores) >= limit > 0 for seen in self.seen.values())

    def _note_the_limit(self) -> None:
        limit = self.manifest.thresholds.get("max_detections", -1)
        if limit > 0 and not self._reached_limit():
            most = max(len(seen.scores) for seen in self.seen.values())
            self.not_covered.append(f"the limit of {limit} detections: no case gave over {most}")
