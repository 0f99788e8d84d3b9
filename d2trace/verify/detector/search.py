"""Chooses the images and thresholds that a whole model is verified on."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from d2trace.errors import VerificationError
from d2trace.manifest import Side
from d2trace.signature import Signature
from d2trace.verify.branches.account import NO_DETECTIONS, NO_SEGMENTS, ONE_DETECTION, Seen, untaken
from d2trace.verify.cases import Case
from d2trace.verify.detector.other_inputs import with_other_lengths, with_other_values
from d2trace.verify.detector.unusual import blanks, cut_outs, unusual_images
from d2trace.verify.driver import Verifier
from d2trace.verify.expected import Expected
from d2trace.verify.scenes import scenes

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


class CaseSearch:
    """`at_depth` makes of a picture of bytes what the model takes."""

    def __init__(
        self, verifier: Verifier, signature: Signature, at_depth: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.verifier, self.suite, self.at_depth = verifier, verifier.suite, at_depth
        self.manifest, self.signature = self.suite.manifest, signature
        self.notes, self.not_covered = verifier.notes, verifier.not_covered
        self.seen: dict[Case, _Summary] = {}

    def run(self, samples: dict[str, np.ndarray]) -> None:
        trained = not self.manifest.source.get("random_weights")
        # Random weights are for a quick try, and masks at a photo's size would take most of it.
        near = 0 if trained else self.manifest.preprocessing.get("min_size") or 0
        images = scenes(samples, self.manifest.static, self.signature.channels, trained, near)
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
        self._try_for_every_side()
        self._vary_the_inputs()
        quickest_first = sorted(self.seen, key=lambda case: self.seen[case].pixels)
        self.verifier.seen = {case: self.seen[case].seen for case in quickest_first}

    def _summary(self, expected: Expected, seen: Seen) -> _Summary:
        boxes, labels = expected.outputs.get("boxes"), expected.semantic
        return _Summary(
            expected.scores,
            boxes[expected.scores.argmax()] if boxes is not None and len(expected) else None,
            expected.network_pixels,
            len(expected.segments or ()),
            labels is not None and (expected.label_count == 1 or labels.min() < labels.max()),
            seen,
        )

    def _check(self, case: Case, known: Expected | None = None) -> None:
        if (expected := self.verifier.check(case, known)) is not None:
            self.seen[case] = self._summary(expected, self.verifier.seen[case])

    def _check_if(self, case: Case, is_new: Callable[[_Summary], Any]) -> None:
        """Spares the export an image that shows nothing new."""
        expected = self._expected(case)
        if expected is None or is_new(self._summary(expected, self.suite.seen(case, expected))):
            self._check(case, expected)

    def _expected(self, case: Case) -> Expected | None:
        """None if the reference raises. To check the case then says what that means."""
        with suppress(Exception):
            return self.suite.expected(case)
        return None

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
        if not any(count for _, count, _ in self.verifier.checked):
            raise VerificationError(
                f"the model finds nothing in any image, so nothing is proven\n  {_MORE_SAMPLES}"
            )
        self._try_for_one()
        self._try_for(NO_DETECTIONS, blanks(self._smallest()))
        limit = self.manifest.thresholds.get("max_detections", -1)
        if limit > 0 and not self._reached_limit():
            most = max(len(one.scores) for one in self.seen.values())
            self.not_covered.append(f"the limit of {limit} detections: no case gave over {most}")

    def _vary_the_inputs(self) -> None:
        """On the cases with the most to compare. It comes last, as other steps take only the
        image of a case."""
        fullest = sorted(self.seen, key=lambda c: (-len(self.seen[c].scores), self.seen[c].pixels))
        for spec in self.signature.further:
            self._check(*with_other_values(self.suite, self.signature, spec.name, fullest[:4]))
        if self.signature.further:
            for case in with_other_lengths(self.signature, fullest[0]):
                self._check(case)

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
        expected = self._expected(everything)
        if expected is None or len(expected) != self.manifest.thresholds.get("max_detections"):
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
            if (expected := self._expected(case)) is None or len(scores := expected.scores) == 1:
                return self._check(case, expected)
            low, high = (cut, high) if len(scores) else (low, cut)

    def _try_for(self, result: Side, images: Iterable[tuple[str, Any]]) -> None:
        if not self._find(lambda one: result in one.seen.sides, images):
            self.verifier.unseen.add(result)

    def _untaken(self, *more: _Summary, with_a_result: bool = True) -> set[Side]:
        runs = [one.seen for one in (*self.seen.values(), *more)]
        return untaken(self.manifest.branches, runs, with_a_result)

    def _try_for_every_side(self) -> None:
        def is_new(one: _Summary) -> bool:
            return any(
                self._untaken(one, with_a_result=kind) < self._untaken(with_a_result=kind)
                for kind in (True, False)
            )

        for name, image in self._unusual():
            if not self._untaken():
                break
            self._check_if(Case(name, self.at_depth(image)), is_new)
