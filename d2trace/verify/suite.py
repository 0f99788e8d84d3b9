"""Chooses the cases, has a judge weigh each, and writes the report."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from d2trace.errors import VerificationError
from d2trace.manifest import Manifest
from d2trace.signature import Signature
from d2trace.tracing.watch import Side
from d2trace.verify.branches import (
    NO_DETECTIONS,
    NO_SEGMENTS,
    ONE_DETECTION,
    Seen,
    account,
    proven_at_export,
    untaken,
)
from d2trace.verify.candidates import Route
from d2trace.verify.cases import Case
from d2trace.verify.judges import judge_for
from d2trace.verify.reference import Expected, Reference
from d2trace.verify.scenes import scenes
from d2trace.verify.trials import Bench, Refused
from d2trace.verify.twins import Twins
from d2trace.verify.unusual import blanks, cut_outs, unusual_images

_MORE_SAMPLES = "Pass --sample-image with a picture in which the model finds something."
_TRIES_FOR_ONE = 6  # thresholds


class _Summary(NamedTuple):
    """Of the reference's result for a case."""

    scores: np.ndarray
    best_box: np.ndarray | None
    pixels: int
    segments: int
    has_two_labels: bool
    seen: Seen


class Suite:
    """One verification of the artifact that `manifest` describes and `routes` open."""

    def __init__(
        self,
        reference: Reference,
        manifest: Manifest,
        routes: Sequence[Route],
        progress: Callable[[str], None],
        max_loss: float | None = None,
        twins: Twins | None = None,
    ) -> None:
        self.manifest, self.progress, self.twins = manifest, progress, twins
        self.signature = Signature.of(manifest)
        self.bench = Bench(reference, self.signature, manifest.batch, routes)
        self.bench.branches = manifest.branches
        self.judge, self.at_depth = judge_for(manifest, max_loss), reference.info.rule.at_depth
        self.notes = list(dict.fromkeys(reference.info.reference_notes))
        self.not_covered: list[str] = []
        self.unseen: set[Side] = set()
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
            self._vary_the_count()
        if "semantic" in self.signature.names():
            self._insist(lambda one: one.has_two_labels, "gives every pixel the same label in")
        if "panoptic" in self.signature.names():
            self._insist(lambda one: one.segments > 0, "gives no panoptic segment for")
            self._try_for(NO_SEGMENTS, blanks(self._smallest()))
        sides = self._compare_every_side()
        figures = self.judge.report()
        self.not_covered += [*sides["not_covered"], *figures.pop("not_covered", ())]
        return {
            "passed": True,
            "reference": "eager detectron2",
            "routes": [route.name for route in self.bench.routes],
            "images": self.rows,
            "detections": sum(row["detections"] for row in self.rows),
            **figures,
            "notes": self.notes,
            "forced": sides["forced"],
            "not_covered": self.not_covered,
        }

    def _summary(self, case: Case, expected: Expected) -> _Summary:
        boxes, labels = expected.outputs.get("boxes"), expected.semantic
        return _Summary(
            expected.scores,
            boxes[expected.scores.argmax()] if boxes is not None and len(expected) else None,
            expected.network_pixels,
            len(expected.segments or ()),
            labels is not None and (expected.label_count == 1 or labels.min() < labels.max()),
            self.bench.seen(case, expected),
        )

    def _check(self, case: Case, known: Expected | None = None) -> None:
        self.progress(f"verifying on {case}")
        compared: dict[int, int] = {}
        routes: dict[str, None] = {}
        try:
            for trial in self.bench.trials(case, known):
                compared.setdefault(trial.slot, self.judge.weigh(trial))
                routes[trial.route] = None
                if case not in self.seen:
                    self.seen[case] = self._summary(case, trial.expected)
        except Refused as refusal:
            self.not_covered.append(str(refusal))
            return
        row: dict[str, Any] = {"name": case.name, "size": list(case.image.shape[:2])}
        row |= {} if case.threshold is None else {"threshold": case.threshold}
        self.rows.append({**row, "detections": sum(compared.values()), "routes": [*routes]})

    def _check_if(self, case: Case, is_new: Callable[[_Summary], Any]) -> None:
        """Spares the export an image that shows nothing new."""
        try:
            expected = self.bench.expected(case)
        except Exception:  # `trials` says what that means
            return self._check(case)
        if is_new(self._summary(case, expected)):
            self._check(case, expected)

    def _find(self, shows: Callable[[_Summary], bool], images: Iterable[tuple[str, Any]]) -> bool:
        """Goes through `images` until some case `shows` what is wanted."""
        for name, image in images:
            if any(map(shows, self.seen.values())):
                break
            self._check_if(Case(name, self.at_depth(image)), shows)
        return any(map(shows, self.seen.values()))

    def _quickest(self, least: int = 0) -> Case | None:
        """The quickest case so far that has `least` different scores."""
        able = [case for case, one in self.seen.items() if len(set(one.scores)) >= least]
        return min(able, key=lambda case: self.seen[case].pixels, default=None)

    def _smallest(self) -> np.ndarray:
        return min(self.seen, key=lambda case: self.seen[case].pixels).image

    def _unusual(self) -> Iterable[tuple[str, np.ndarray]]:
        largest = max(self.seen, key=lambda case: self.seen[case].pixels)
        fullest = max(self.seen, key=lambda case: len(self.seen[case].scores))
        return unusual_images(self._smallest(), largest.image, fullest.image)

    def _insist(self, shows: Callable[[_Summary], bool], otherwise: str) -> None:
        if not self._find(shows, self._unusual()):
            raise VerificationError(
                f"the model {otherwise} every image, so nothing is proven\n  {_MORE_SAMPLES}"
            )

    def _vary_the_count(self) -> None:
        if "score" in self.manifest.thresholds:
            self._move_the_threshold()
        if not any(row["detections"] for row in self.rows):
            raise VerificationError(
                f"the model finds nothing in any image, so nothing is proven\n  {_MORE_SAMPLES}"
            )
        self._try_for_one()
        self._try_for(NO_DETECTIONS, blanks(self._smallest()))
        limit = self.manifest.thresholds.get("max_detections", -1)
        if limit > 0 and not self._reached_limit():
            most = max(len(one.scores) for one in self.seen.values())
            self.not_covered.append(f"the limit of {limit} detections: no case gave over {most}")

    def _reached_limit(self) -> bool:
        limit = self.manifest.thresholds.get("max_detections", -1)
        return any(len(one.scores) >= limit > 0 for one in self.seen.values())

    def _move_the_threshold(self) -> None:
        smallest = self._smallest()
        if not self._quickest(1):
            self.notes.append(
                "the model found nothing in any image, so its best candidates were compared "
                "before the score threshold"
            )
        if not self._reached_limit():
            self._check(*self._lowered(smallest))
        if varied := self._quickest(2):
            # In the widest gap among the middle scores, where rounding decides nothing.
            scores = np.unique(self.seen[varied].scores)
            spare = (len(scores) - 2) // 4
            scores = scores[spare : len(scores) - spare]
            gap = int(np.diff(scores).argmax())
            cut = float(np.clip(scores[gap : gap + 2].mean(), 0, 1))
            self._check(Case("a higher threshold", varied.image, cut))
        self._check(Case("no detections", smallest, 1.0))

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

    def _try_for_one(self) -> None:
        """An axis of length one is squeezed and broadcast as no other is."""
        if any(len(one.scores) == 1 for one in self.seen.values()):
            return
        ties = {
            c: np.count_nonzero(s.scores == s.scores.max())
            for c, s in self.seen.items()
            if len(s.scores)
        }
        case = min(ties, key=lambda case: (ties[case] > 1, self.seen[case].pixels))
        if "score" in self.manifest.thresholds:
            self._raise_to_one(case)
        box = self.seen[case].best_box
        self._try_for(ONE_DETECTION, () if box is None else cut_outs(case.image, box))

    def _raise_to_one(self, start: Case) -> None:
        """By halving, as a model may change its scores after the threshold."""
        low, high, scores = 0.0, 1.0, self.seen[start].scores
        for _ in range(_TRIES_FOR_ONE):
            cut = float(np.sort(scores)[-2:].mean()) if len(scores) else high
            cut = cut if low < cut < high else (low + high) / 2
            case = Case("one detection", start.image, cut)
            try:
                expected = self.bench.expected(case)
            except Exception:  # `trials` says what that means
                return self._check(case)
            if len(scores := expected.scores) == 1:
                return self._check(case, expected)
            low, high = (cut, high) if len(scores) else (low, cut)

    def _try_for(self, result: Side, images: Iterable[tuple[str, Any]]) -> None:
        if not self._find(lambda one: result in one.seen.sides, images):
            self.unseen.add(result)

    def _untaken(self, *more: _Summary, with_a_result: bool = True) -> set[Side]:
        runs = [one.seen for one in (*self.seen.values(), *more)]
        return untaken(self.manifest.branches, runs, with_a_result)

    def _compare_every_side(self) -> dict[str, Any]:
        def is_new(one: _Summary) -> bool:
            return any(
                self._untaken(one, with_a_result=kind) < self._untaken(with_a_result=kind)
                for kind in (True, False)
            )

        for name, image in self._unusual():
            if not self._untaken():
                break
            self._check_if(Case(name, self.at_depth(image)), is_new)
        missing = self._untaken(with_a_result=False) | self.unseen
        if self.twins is None:
            proven = proven_at_export(self.manifest, missing)
        else:
            quickest_first = sorted(self.seen, key=lambda case: self.seen[case].pixels)
            cases = {case: self.seen[case].seen for case in quickest_first}
            proven = self.twins.prove(self.bench, missing | self._untaken(), cases, self.progress)
        return account(self.manifest.branches, missing, proven)
