"""Pairs two sets of detections, and holds each pair to the fp32 limits."""

from dataclasses import dataclass, field

import numpy as np

from d2trace.runtime.detections import Detections
from d2trace.runtime.outputs import PATCHES
from d2trace.verify.expected import BOX_LIMIT, SCORE_LIMIT, Expected, outline, whole_mask
from d2trace.verify.judges.overlaps import box_iou
from d2trace.verify.judges.ties import Bracket

MASK_IOU_LIMIT = 0.99
_PAIRING_GRID = 160
MASK_OUTPUTS = ("masks", "mask_probs", "small_masks", "mask_steps", PATCHES)
_ROW_OUTPUTS = ("boxes", "scores", "classes", *MASK_OUTPUTS, "keypoints")


@dataclass
class Matching:
    """`pairs` agree in everything. `near_misses` says what failed, by index of the candidate."""

    pairs: dict[int, int] = field(default_factory=dict)
    missing: list[int] = field(default_factory=list)
    extra: list[int] = field(default_factory=list)
    near_misses: dict[int, str] = field(default_factory=dict)
    box_error: float = 0.0
    score_error: float = 0.0
    mask_iou: float = 1.0
    tied_pixels: int = 0
    by_mask: bool = False


def mask_iou(one: np.ndarray, other: np.ndarray) -> float:
    union = np.count_nonzero(one | other)
    return np.count_nonzero(one & other) / union if union else 1.0


def mask_overlaps(these: Detections, those: Detections) -> np.ndarray:
    """The IoU of every pair, on a grid that is fine enough for pairing. Two empty masks match."""
    steps = tuple(slice(None, None, side // _PAIRING_GRID + 1) for side in these.image_size)
    one, other = (
        np.array([whole_mask(found, n)[steps].ravel() for n in range(len(found))], np.float32)
        for found in (these, those)
    )
    shared = one @ other.T
    union = one.sum(1)[:, None] + other.sum(1) - shared
    return np.where(union > 0, shared / np.maximum(union, 1), 1)


def match(
    expected: Expected, found: Detections, row_names: list[str], bracket: Bracket | None = None
) -> Matching:
    """`row_names` lists the outputs that have a row for each detection."""
    matching = Matching(by_mask=expected.outlined)
    if len(expected) and len(found):
        distance = _box_distance(expected.boxes[:, None], found.boxes[None], expected.scale)
        apart = distance / BOX_LIMIT
        if expected.outlined:  # one tied pixel moves an outline, so each is held to its own mask
            distance[:] = [_off_outline(found, j) for j in range(len(found))]
            apart = (1 - mask_overlaps(expected, found)) / (1 - MASK_IOU_LIMIT)
        gap = np.abs(expected.scores[:, None] - found.scores)
        cost = np.nan_to_num(np.minimum(apart + gap / SCORE_LIMIT, 100), nan=100)
        cost[expected.classes[:, None] != found.classes] = 101
        for i, j in _nearest_first(cost):
            if expected.classes[i] != found.classes[j]:
                continue
            if not distance[i, j] <= BOX_LIMIT:
                problem: str | None = f"boxes: off by {distance[i, j]:.3g} px (limit {BOX_LIMIT})"
            elif not gap[i, j] <= SCORE_LIMIT:
                problem = f"scores: off by {gap[i, j]:.3g} (limit {SCORE_LIMIT})"
            else:
                problem = (
                    _mask_problem(expected, i, found, j, matching, bracket)
                    or _keypoint_problem(expected, i, found, j, matching)
                    or _field_problem(expected, i, found, j, row_names)
                )
            if problem is None:
                matching.pairs[i] = j
                matching.box_error = max(matching.box_error, float(distance[i, j]))
                matching.score_error = max(matching.score_error, float(gap[i, j]))
            elif box_iou(expected.boxes[[i]], found.boxes[[j]])[0, 0] > 0.5 or cost[i, j] < 100:
                matching.near_misses[j] = problem
    matching.missing = [i for i in range(len(expected)) if i not in matching.pairs]
    matching.extra = sorted(set(range(len(found))) - set(matching.pairs.values()))
    return matching


def _nearest_first(cost: np.ndarray) -> list[tuple[int, int]]:
    """Pairs in which each row and each column comes once."""
    pairs: dict[int, int] = {}
    columns: set[int] = set()
    for place in cost.argsort(None, kind="stable").tolist():
        row, column = divmod(place, cost.shape[1])
        if row not in pairs and column not in columns:
            pairs[row] = column
            columns.add(column)
            if len(pairs) == min(cost.shape):
                break
    return sorted(pairs.items())


def _off_outline(found: Detections, index: int) -> float:
    """How far a box is from its mask's outline, with pixels on the threshold taken either way."""
    box = found.boxes[index]
    if not (distance := np.abs(box - outline(whole_mask(found, index))).max()):
        return 0.0
    least, most = (whole_mask(found, index, shift) for shift in (-SCORE_LIMIT, SCORE_LIMIT))
    inner, outer, outward = np.array(outline(least)), np.array(outline(most)), [-1, -1, 1, 1]
    holds_inner = not least.any() or ((box - inner) * outward >= 0).all()
    within_outer = not box.any() and not least.any() or ((outer - box) * outward >= 0).all()
    return 0.0 if holds_inner and within_outer else float(distance)


def _box_distance(these: np.ndarray, those: np.ndarray, scale: float) -> np.ndarray:
    difference = np.abs(these - those)
    if these.shape[-1] == 5:  # an angle counts by how far it moves the box's ends
        turn = np.radians(np.minimum(difference[..., 4], np.abs(360 - difference[..., 4])))
        difference[..., 4] = turn * these[..., 2:4].max(-1) / 2
    return difference.max(-1) * scale


def _mask_problem(
    expected: Expected,
    i: int,
    found: Detections,
    j: int,
    matching: Matching,
    bracket: Bracket | None,
) -> str | None:
    if not expected.has_masks:
        return None
    wanted, got = whole_mask(expected, i), whole_mask(found, j)
    iou = mask_iou(wanted, got)
    if iou < MASK_IOU_LIMIT:
        # In a small mask one pixel is over 1%. It may flip if its probability is the threshold's.
        tied = whole_mask(found, j, SCORE_LIMIT) != whole_mask(found, j, -SCORE_LIMIT)
        flipped = np.count_nonzero((wanted != got) & tied)
        rest = mask_iou(wanted & ~tied, got & ~tied) if flipped <= 4 else 0.0
        if rest < MASK_IOU_LIMIT and bracket is not None:
            # More may flip where eager's are level too. Pasted masks have only eager's word.
            tied = bracket.tied_pixels(expected, i) & (tied | ("masks" in found.outputs))
            flipped = np.count_nonzero((wanted != got) & tied)
            rest = mask_iou(wanted & ~tied, got & ~tied)
        if rest < MASK_IOU_LIMIT:
            return f"masks: IoU {iou:.3f} (limit {MASK_IOU_LIMIT})"
        matching.tied_pixels += int(flipped)
        iou = rest
    matching.mask_iou = min(matching.mask_iou, float(iou))
    return None


def _keypoint_problem(
    expected: Expected, i: int, found: Detections, j: int, matching: Matching
) -> str | None:
    if expected.keypoints is None or found.keypoints is None:
        return None
    wanted, got = expected.keypoints[i], found.keypoints[j]
    if not (gap := np.abs(wanted[:, 2] - got[:, 2]).max()) <= SCORE_LIMIT:
        return f"keypoints: scores off by {gap:.3g} (limit {SCORE_LIMIT})"
    distance = np.abs(wanted[:, :2] - got[:, :2]).max(1) * expected.scale
    moved = ~(distance <= BOX_LIMIT)
    if moved.any():
        if not expected.keypoints_tie(i, got[:, :2])[moved].all():
            return f"keypoints: off by {distance.max():.3g} px (limit {BOX_LIMIT})"
        matching.tied_pixels += int(moved.sum())
    return None


def _field_problem(
    expected: Expected, i: int, found: Detections, j: int, row_names: list[str]
) -> str | None:
    for name in row_names:
        if name not in _ROW_OUTPUTS:
            rows = expected.outputs[name]
            if len(found.outputs[name]) != len(found):
                return f"{name}: {len(found.outputs[name])} rows for {len(found)} detections"
            if problem := array_problem(name, rows[i], found.outputs[name][j], expected.peak(name)):
                return problem
    return None


def array_problem(
    name: str, wanted: np.ndarray, got: np.ndarray, peak: float | None = None
) -> str | None:
    """For outputs whose meaning we do not know: equal to 1e-3 of their size, or of 1 if that is
    more. Small values must also be within 1% of `peak`, the largest in the whole output."""
    if wanted.shape != got.shape:
        return f"{name}: shape {got.shape} instead of {wanted.shape}"
    if not wanted.size:
        return None
    error = np.abs(wanted.astype(float) - got).max()
    size = np.abs(wanted.astype(float)).max()
    limit = min(SCORE_LIMIT * max(1, size), 0.01 * (size if peak is None else peak) + 1e-7)
    limit = limit if wanted.dtype.kind == "f" else 0
    return None if error <= limit else f"{name}: off by {error:.3g} (limit {limit:.3g})"
