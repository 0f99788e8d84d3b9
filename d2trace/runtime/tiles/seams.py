"""Joins what neighbouring tiles found: one object seen twice, or in pieces that a seam has cut."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from d2trace.runtime.detections import Detections

MASK_SOURCES = ("masks", "mask_probs", "small_masks")
Window = tuple[int, int, int, int]  # x0, y0, x1, y1
# The IoU of two boxes within what both tiles see, if they have one class, and if they have two.
_SAME_OBJECT, _SAME_DESPITE_CLASS = 0.4, 0.7
_AT_THE_SEAM = 0.02  # of a tile's side; the box of a cut object does not quite reach the edge


@dataclass(frozen=True, eq=False)
class Piece:
    """A detection in the whole image's pixels, but for the model's own fields.

    `parts` are the pieces that it stands for, once joined.
    """

    rows: dict[str, np.ndarray]
    patch: tuple[int, int, np.ndarray] | None
    window: Window
    clearance: float
    parts: tuple["Piece", ...] = ()

    @property
    def box(self) -> np.ndarray:
        return self.rows["boxes"]

    @property
    def is_cut(self) -> bool:
        return self.clearance <= _AT_THE_SEAM


Tiles = dict[Window, list[Piece]]


def pieces_of(found: Detections, window: Window, image_size: tuple[int, int]) -> list[Piece]:
    left, top = window[:2]
    columns = {name: found.outputs[name] for name in found.row_names if name not in MASK_SOURCES}
    columns |= {"boxes": found.boxes, "scores": found.scores, "classes": found.classes}
    pieces = []
    for row in range(len(found)):
        rows = {name: values[row].copy() for name, values in columns.items()}
        rows["boxes"] += np.array([left, top] * 2, np.float32)
        if "keypoints" in rows:
            rows["keypoints"][:, :2] += np.array([left, top], np.float32)
        patch = None
        if found.has_masks:
            y, x, mask = found.mask_patch(row)
            patch = top + y, left + x, mask.copy()
        clearance = _clearances(rows["boxes"], np.array([window]), image_size).item()
        pieces.append(Piece(rows, patch, window, clearance))
    return pieces


def joined(tiles: Tiles, image_size: tuple[int, int]) -> list[Piece]:
    """One for each object, the surest first. Two detections of one tile are never joined."""
    windows, views = np.array(list(tiles)), list(tiles.values())
    links = []
    for number, pieces in enumerate(views):
        shared = np.minimum(windows[number, 2:], windows[:number, 2:]) > np.maximum(
            windows[number, :2], windows[:number, :2]
        )
        for other in np.flatnonzero(shared.all(1)):
            links += _links(pieces, views[other]) if pieces and views[other] else []
    group_of = {piece: [piece] for pieces in views for piece in pieces}
    for _, one, another in sorted(links, key=lambda link: -link[0]):
        together = group_of[one] + group_of[another]
        if all(a.window != b.window for a, b in combinations(together, 2)):
            group_of.update(dict.fromkeys(together, together))
    wholes = [_whole(group) for piece, group in group_of.items() if piece is group[0]]
    # What is cut in each of its tiles, and lies in full view of one that did not take it, is a
    # fragment. At a corner, up to three tiles may agree on one.
    objects = [
        one
        for one in wholes
        if not one.is_cut or _clearances(one.box, windows, image_size).max() <= _AT_THE_SEAM
    ]
    object_of = {part: one for one in objects for part in one.parts}
    objects = [one for one in objects if not _is_second_label(one, tiles[one.window], object_of)]
    return sorted(objects, key=lambda one: -one.rows["scores"])


def box_overlaps(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """The IoU of each pair."""
    a, b = these[:, None], those
    common = (np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])).clip(0).prod(-1)
    areas = sum((boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (a, b))
    return common / np.maximum(areas - common, 1e-9)


def _clearances(box: np.ndarray, windows: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """How far inside each tile's seams `box` is, as a share of the tile. The image's edges are
    no seams."""
    shares = (box - windows) * (1, 1, -1, -1) / np.tile(windows[:, 2:] - windows[:, :2], 2)
    return np.where(windows == (0, 0, *image_size[::-1]), np.inf, shares).min(1)


def _links(these: list[Piece], those: list[Piece]) -> list[tuple[float, Piece, Piece]]:
    """Each with its strength. Those within a class are stronger than any between two."""
    windows = np.array([these[0].window, those[0].window])
    low, high = np.tile(windows[:, :2].max(0), 2), np.tile(windows[:, 2:].min(0), 2)
    overlaps = box_overlaps(*(np.clip([p.box for p in side], low, high) for side in (these, those)))
    alike = np.equal.outer(*([p.rows["classes"] for p in side] for side in (these, those)))
    linked = np.argwhere(overlaps > np.where(alike, _SAME_OBJECT, _SAME_DESPITE_CLASS))
    return [(overlaps[i, j] + alike[i, j], these[i], those[j]) for i, j in linked.tolist()]


def _whole(group: list[Piece]) -> Piece:
    """From the tile with the best view, or from all of them if a seam cuts it in each."""
    if uncut := [piece for piece in group if not piece.is_cut]:
        label = max(uncut, key=lambda piece: piece.rows["scores"]).rows["classes"]
        best = max(uncut, key=lambda piece: (piece.rows["classes"] == label, piece.clearance))
        return replace(best, parts=tuple(group))
    group = sorted(group, key=lambda piece: -(piece.box[2:] - piece.box[:2]).prod())
    best, boxes = group[0], np.array([piece.box for piece in group])
    rows = {**best.rows, "boxes": np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])}
    if "keypoints" in rows:  # each from the tile that is surest of it
        points = np.array([piece.rows["keypoints"] for piece in group])
        rows["keypoints"] = points[points[..., 2].argmax(0), np.arange(points.shape[1])]
    patches = [piece.patch for piece in group if piece.patch and piece.patch[2].size]
    patch = _union(patches) if patches else best.patch
    return replace(best, rows=rows, patch=patch, parts=tuple(group))


def _is_second_label(one: Piece, beside: list[Piece], object_of: dict[Piece, Piece]) -> bool:
    """Whether its tile gave an object two classes, and one with a better view only the other."""
    seen_from = {part.window for part in one.parts}
    overlaps = box_overlaps(one.box[None], np.array([piece.box for piece in beside]))[0]
    twins = (object_of.get(beside[n]) for n in np.flatnonzero(overlaps > _SAME_DESPITE_CLASS))
    return any(
        twin and twin.window not in seen_from and twin.clearance > max(one.clearance, _AT_THE_SEAM)
        for twin in twins
    )


def _union(patches: list[tuple[int, int, np.ndarray]]) -> tuple[int, int, np.ndarray]:
    top, left = np.min([(y, x) for y, x, _ in patches], 0).tolist()
    bottom, right = np.max([np.add((y, x), mask.shape) for y, x, mask in patches], 0).tolist()
    whole = np.zeros((bottom - top, right - left), bool)
    for y, x, mask in patches:
        whole[y - top : y - top + mask.shape[0], x - left : x - left + mask.shape[1]] |= mask
    return top, left, whole
