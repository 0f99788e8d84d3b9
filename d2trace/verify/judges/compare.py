"""The verdict on one image: every difference is either proven to sit on a threshold, or an error.

A difference at the last score threshold, top-k or NMS is proven from the numbers. One further in
(a proposal, a pooling level) is proven by a witness: the untouched model itself gives the export's
result once its input is disturbed by a small fraction of one grey level. On a plateau,
where rounding decides many things at once, the export must lie within a bracket of eager's results.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from d2trace.runtime.detections import Detections
from d2trace.verify.expected import SCORE_LIMIT, Expected
from d2trace.verify.judges.maps import map_problem
from d2trace.verify.judges.matching import MASK_OUTPUTS, Matching, match
from d2trace.verify.judges.overlaps import box_iou
from d2trace.verify.judges.ties import Bracket, same_detection

# In opposite pairs: whatever sits on a threshold is pushed over it by one of the two.
_JITTERS = [
    (seed, sign * size)
    for seed, size in enumerate((0.002, 0.01, 0.01, 0.03, 0.03))
    for sign in (1, -1)
]
_NMS_BAND = 2e-3


@dataclass
class Verdict:
    matching: Matching
    flips: int = 0
    problem: str | None = None


def compare(
    expected: Expected,
    found: Detections,
    row_names: list[str],
    thresholds: dict[str, float],
    rerun: Callable[[tuple[int, float]], Expected],
) -> Verdict:
    """`rerun(jitter)` runs the reference again with noise; it is only called on a difference."""
    if problem := output_problem(expected, found):
        return Verdict(Matching(), 0, problem)
    bracket = Bracket(rerun, found)
    matching = match(expected, found, row_names, bracket)
    band = min(SCORE_LIMIT, max(10 * matching.score_error, 1e-6))
    missing = {i for i in matching.missing if not _on_edge(expected, i, found, thresholds, band)}
    extra = {j for j in matching.extra if not _on_edge(found, j, expected, thresholds, band)}
    problem = map_problem(expected, found, matching)
    flips = max(len(matching.missing), len(matching.extra))
    # Rounding flips a few. When most differ, a search for witnesses would only take time.
    plausible = flips <= 2 + len(expected) // 4

    for jitter in _JITTERS if plausible else ():
        if not (missing or extra or problem):
            break
        witness = rerun(jitter)
        drift = match(witness, expected, row_names)
        if len(drift.extra) > 2 + len(expected) // 4:
            continue  # this much noise is no longer mere rounding to this model
        seen = match(witness, found, row_names)
        missing -= set(drift.extra)
        extra -= set(seen.pairs.values())
        if problem and map_problem(witness, found, seen) is None:
            problem, flips = None, flips + 1

    if not plausible:
        missing, extra = set(matching.missing), set(matching.extra)
    if missing or extra:
        known = [matching.near_misses[j] for j in sorted(extra) if j in matching.near_misses]
        count = f"{len(missing)} of detectron2's {len(expected)} missing, {len(extra)} unexpected"
        problem = f"{known[0]}; detections: {count}" if known else f"detections: {count}"
    if problem and (between := _within(bracket, found, row_names)):
        if expected.semantic is not None:
            between.tied_pixels += int(np.count_nonzero(expected.semantic != found.semantic))
        return Verdict(between, flips)
    return Verdict(matching, flips, problem)


def _within(bracket: Bracket, found: Detections, row_names: list[str]) -> Matching | None:
    """The matching with the fuller end, if the export has all that both ends have, and nothing
    that neither has."""
    one, other = bracket.ends
    if output_problem(one, found) or output_problem(other, found):
        return None
    first, second = (match(end, found, row_names, bracket) for end in (one, other))
    if set(first.extra) & set(second.extra) or len(found) < min(len(one), len(other)):
        return None
    if any(same_detection(one, row, other) is not None for row in first.missing):
        return None
    for result in bracket.results():
        if map_problem(result, found, match(result, found, row_names, bracket)) is None:
            return max(first, second, key=lambda matching: len(matching.pairs))
    return None


def is_left_to_chance(
    expected: Expected,
    found: Detections,
    row_names: list[str],
    rerun: Callable[[tuple[int, float]], Expected],
) -> bool:
    """Whether the faintest noise costs eager each detection that the export lacks, and brings in
    as many others. So it goes on a flat image, where countless anchors tie."""
    if output_problem(expected, found):
        return False
    matching = match(expected, found, row_names)
    if not (matching.missing or matching.extra):
        return False
    witnesses = [rerun(jitter) for jitter in _JITTERS[:4]]
    if len(found) < min(map(len, [expected, *witnesses])) * 3 // 4:
        return False
    drifts = [match(witness, expected, row_names) for witness in witnesses]
    unsteady = {row for drift in drifts for row in drift.extra}
    arrivals = max(len(drift.missing) for drift in drifts)
    return unsteady >= set(matching.missing) and len(matching.extra) <= max(arrivals, len(unsteady))


def output_problem(expected: Expected, found: Detections) -> str | None:
    """Whether the two sides have other outputs. A model that finds nothing may leave some out."""
    names, wanted = (
        {"masks" if name in MASK_OUTPUTS else name for name in one.outputs}
        for one in (found, expected)
    )
    if names != wanted and (len(expected) or not names >= wanted):
        return f"outputs: {sorted(names)}, not {sorted(wanted)}"
    return None


def _on_edge(
    own: Detections, index: int, other: Detections, thresholds: dict[str, float], band: float
) -> bool:
    """Whether `other` may lack this detection because of rounding in the very last step."""
    score = own.scores[index]
    if "score" in thresholds and abs(score - thresholds["score"]) <= band:
        return True
    if len(other) and len(other) == thresholds.get("max_detections"):
        full = len(own) == len(other)
        if full and score <= other.scores.min() + band:
            return True
    rivals = (other.classes == own.classes[index]) & (other.scores >= score - band)
    if "nms" in thresholds and rivals.any():
        overlaps = box_iou(own.boxes[[index]], other.boxes[rivals])
        return bool(np.abs(overlaps.max() - thresholds["nms"]) <= _NMS_BAND)
    return False
