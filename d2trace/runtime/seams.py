"""Joins what neighbouring tiles found: one object seen twice, or in pieces that a seam has cut."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from d2trace.runtime.detections import Detections

MASK_SOURCES = ("masks", "mask_probs", "small_masks")
Window = tuple[int, int, int, int]  # x0, y0, x1, y1
_SAME_OBJECT = 0.4  # the IoU of two boxes, within what both tiles see
_AT_THE_SEAM = 0.02  # of a tile's side; the box of a cut object does not quite reach the edge


@dataclass(frozen=True, eq=False)
class Piece:
    """A detection in the whole image's pixels. `seams` is its tile's window, with the edges of
    the image itself infinitely far away."""

    rows: dict[str, np.ndarray]
    patch: tuple[int, int, np.ndarray] | None
    window: Window
    seams: np.ndarray

    @property
    def box(self) -> np.ndarray:
        return self.rows["boxes"]

    def clearance(self, box: np.ndarray) -> float:
        """How far `box` is from the nearest seam of this tile, as a share of the tile."""
        sides = np.subtract(self.window[2:], self.window[:2])
        return float(((box - self.seams) * (1, 1, -1, -1) / np.tile(sides, 2)).min())


def pieces_of(found: Detections, window: Window, image_size: tuple[int, int]) -> list[Piece]:
    left, top = window[:2]
    outer = np.equal(window, (0, 0, *image_size[::-1]))
    seams = np.where(outer, np.array([-1, -1, 1, 1]) * np.inf, window)
    pieces = []
    for row in range(len(found)):
        rows = {
            name: found.outputs[name][row].copy()
            for name in found.row_names
            if name not in MASK_SOURCES
        }
        rows["boxes"] += np.array([left, top] * 2, np.float32)
        if "keypoints" in rows:
            rows["keypoints"][:, :2] += np.array([left, top], np.float32)
        patch = None
        if found.has_masks:
            y, x, mask = found.mask_patch(row)
            patch = top + y, left + x, mask.copy()
        pieces.append(Piece(rows, patch, window, seams))
    return pieces


def joined(tiles: list[list[Piece]]) -> list[Piece]:
    """One for each object, the surest first. Two detections of one tile are never joined."""
    tiles = [pieces for pieces in tiles if pieces]
    windows = np.array([pieces[0].window for pieces in tiles]).reshape(-1, 4)
    links = []
    for number, pieces in enumerate(tiles):
        shared = np.minimum(windows[number, 2:], windows[:number, 2:]) > np.maximum(
            windows[number, :2], windows[:number, :2]
        )
        for other in np.flatnonzero(shared.all(1)):
            links += _links(pieces, tiles[other])
    group_of = {piece: [piece] for pieces in tiles for piece in pieces}
    for _, one, another in sorted(links, key=lambda link: -link[0]):
        together = group_of[one] + group_of[another]
        if all(a.window != b.window for a, b in combinations(together, 2)):
            group_of.update(dict.fromkeys(together, together))
    wholes = [_whole(group) for piece, group in group_of.items() if piece is group[0]]
    objects = [one for one, is_cut in wholes if not (is_cut and _is_fragment(one, tiles, windows))]
    return sorted(objects, key=lambda one: -one.rows["scores"])


def _links(these: list[Piece], those: list[Piece]) -> list[tuple[float, Piece, Piece]]:
    windows = np.array([these[0].window, those[0].window])
    low, high = np.tile(windows[:, :2].max(0), 2), np.tile(windows[:, 2:].min(0), 2)
    a, b = (np.clip([piece.box for piece in pieces], low, high) for pieces in (these, those))
    a = a[:, None]
    common = (np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])).clip(0).prod(-1)
    areas = sum((boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (a, b))
    overlaps = common / np.maximum(areas - common, 1e-9)
    return [
        (overlaps[i, j], these[i], those[j])
        for i, j in np.argwhere(overlaps > _SAME_OBJECT).tolist()
        if these[i].rows["classes"] == those[j].rows["classes"]
    ]


def _whole(group: list[Piece]) -> tuple[Piece, bool]:
    """From the tile with the best view, or from all of them if a seam cuts it in each.

    Also whether it is a cut piece with no partner.
    """
    best = max(group, key=lambda piece: piece.clearance(piece.box))
    if best.clearance(best.box) > _AT_THE_SEAM:
        return best, False
    best = max(group, key=lambda piece: (piece.box[2:] - piece.box[:2]).prod())
    boxes = np.array([piece.box for piece in group])
    rows = {**best.rows, "boxes": np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])}
    patches = [piece.patch for piece in group if piece.patch and piece.patch[2].size]
    return replace(best, rows=rows, patch=_union(patches) if patches else best.patch), len(
        group
    ) == 1


def _is_fragment(piece: Piece, tiles: list[list[Piece]], windows: np.ndarray) -> bool:
    """Whether a cut piece with no partner lies in full view of a tile that did not take it."""
    holds = (windows[:, :2] <= piece.box[:2]) & (piece.box[2:] <= windows[:, 2:])
    return any(
        tiles[n][0].clearance(piece.box) > _AT_THE_SEAM for n in np.flatnonzero(holds.all(1))
    )


def _union(patches: list[tuple[int, int, np.ndarray]]) -> tuple[int, int, np.ndarray]:
    top, left = np.min([(y, x) for y, x, _ in patches], 0).tolist()
    bottom, right = np.max([np.add((y, x), mask.shape) for y, x, mask in patches], 0).tolist()
    whole = np.zeros((bottom - top, right - left), bool)
    for y, x, mask in patches:
        whole[y - top : y - top + mask.shape[0], x - left : x - left + mask.shape[1]] |= mask
    return top, left, whole
