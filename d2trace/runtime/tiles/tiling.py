"""Runs a model on overlapping tiles of a large image, one at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, product

import numpy as np

from d2trace.errors import InputError
from d2trace.manifest import Manifest
from d2trace.runtime.densepose import OUTPUTS as DENSEPOSE_OUTPUTS
from d2trace.runtime.detections import Detections
from d2trace.runtime.outputs import PATCHES
from d2trace.runtime.tiles.fields import Roles, moved_fields
from d2trace.runtime.tiles.maps import TileMaps
from d2trace.runtime.tiles.seams import (
    MASK_SOURCES,
    Piece,
    Tiles,
    Window,
    box_overlaps,
    joined,
    pieces_of,
)
from d2trace.signature import CLASS_SCORES, VOCABULARY, Signature

Tile = int | Sequence[int]
DEFAULT_OVERLAP = 0.25
_LEAST_SIDE, _MOST_OVERLAP = 32, 0.5
_ABOUT_THERE = 0.3  # the IoU of a piece with a view of more of its object
_SCORES = ("objectness_logits", CLASS_SCORES)  # the fields that hold no coordinates


@dataclass(frozen=True)
class Tiling:
    """`size` is a tile's height and width. `overlap` is the least share that neighbours have."""

    size: tuple[int, int]
    overlap: float
    _roles: dict[tuple[int, int], Roles] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, tile: Tile | None, overlap: float | None, manifest: Manifest) -> "Tiling | None":
        if tile is None:
            if overlap is not None:
                raise InputError("--overlap is between tiles\n  Add --tile HEIGHTxWIDTH.")
            return None
        sides = [tile] * 2 if isinstance(tile, int) else list(tile)
        if len(sides) != 2 or not all(
            isinstance(side, int) and side >= _LEAST_SIDE for side in sides
        ):
            raise InputError(f"a tile is a height and a width of {_LEAST_SIDE} or more, not {tile}")
        overlap = DEFAULT_OVERLAP if overlap is None else overlap
        if not 0 < overlap <= _MOST_OVERLAP:
            raise InputError(
                f"the overlap is a share of a tile, over 0 and up to {_MOST_OVERLAP}, not {overlap}"
            )
        _check_model(manifest, sides)
        return cls((sides[0], sides[1]), overlap)

    def run(
        self,
        detect: Callable[[list[np.ndarray]], list[Detections]],
        pixels: np.ndarray,
        at_once: int,
    ) -> Detections:
        """Of each tile, only its objects are kept, so memory does not grow with their number."""

        def detect_each(crops: Iterable[np.ndarray]) -> Iterator[Detections]:
            rest = map(np.ascontiguousarray, crops)
            while group := list(islice(rest, at_once)):
                yield from detect(group)

        def look(windows: Iterable[Window]) -> Iterator[Detections]:
            return detect_each(pixels[y0:y1, x0:x1] for x0, y0, x1, y1 in windows)

        size = pixels.shape[0], pixels.shape[1]
        owned_by, maps = self._windows(size), TileMaps(size)
        tiles: Tiles = {}
        for number, (window, found) in enumerate(zip(owned_by, look(owned_by))):
            tiles[window] = pieces_of(found, window, size)
            maps.add(found, window, owned_by[window], tiles[window])
            if number == 0 or len(found):  # an eager model may leave fields out of an empty result
                like = found
        objects = joined(tiles, size)
        own = [name for name in like.extras if name not in _SCORES]
        if own and any(one.is_cut for one in objects):
            objects = _seen_whole(objects, tiles, look, size)

        outputs = {
            name: np.array([one.rows[name] for one in objects], rows.dtype).reshape(
                len(objects), *rows.shape[1:]
            )
            for name in like.row_names
            if name not in MASK_SOURCES
            for rows in [like.outputs[name]]
        }
        if objects and (unknown := [name for name in own if name not in DENSEPOSE_OUTPUTS]):
            roles = self._roles.setdefault(like.image_size, {})
            outputs |= moved_fields(unknown, objects, pixels, detect_each, roles)
        if like.has_masks:
            outputs[PATCHES] = np.fromiter((one.patch for one in objects), object, len(objects))
        whole = maps.outputs(objects, like)
        return Detections(size, outputs | whole, like.labels, whole)

    def _windows(self, size: tuple[int, int]) -> dict[Window, Window]:
        """Each tile, and the part of the image that lies nearest to its middle."""
        down, across = (self._spans(size[axis], self.size[axis]) for axis in (0, 1))
        return {
            (x[0], y[0], x[1], y[1]): (x[2], y[2], x[3], y[3]) for y, x in product(down, across)
        }

    def _spans(self, length: int, side: int) -> Iterator[tuple[int, int, int, int]]:
        count = max(math.ceil((length - side) / int(side * (1 - self.overlap))), 0) + 1
        starts = np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()
        middles = ((one + side + other) // 2 for one, other in zip(starts, starts[1:]))
        borders = [0, *middles, length]
        for start, first, end in zip(starts, borders, borders[1:]):
            yield start, min(start + side, length), first, end


def _seen_whole(
    objects: list[Piece],
    tiles: Tiles,
    look: Callable[[Iterable[Window]], Iterator[Detections]],
    size: tuple[int, int],
) -> list[Piece]:
    """A model's own fields cannot be joined from pieces, so a cut object gets a tile of its own."""
    sides = np.array(next(iter(tiles))[2:])
    while cut := [one for one in objects if one.is_cut]:
        boxes = np.array([one.box for one in cut])
        corners = (boxes[:, :2] + boxes[:, 2:] - sides) / 2
        corners = corners.round().clip(0, size[::-1] - sides).astype(int)
        around = map(tuple, np.hstack([corners, corners + sides]).tolist())
        if not (windows := [window for window in dict.fromkeys(around) if window not in tiles]):
            x0, y0, x1, y1 = cut[0].box.round().astype(int).tolist()
            raise InputError(
                f"the object at x={x0}, y={y0} is {y1 - y0}x{x1 - x0} (height x width) and fits in "
                "no tile, and the model's own fields cannot be joined from pieces\n"
                "  Use a larger --tile."
            )
        for window, found in zip(windows, look(windows)):
            tiles[window] = [  # the other objects that it cuts are for their own tiles
                piece
                for piece in pieces_of(found, window, size)
                if not piece.is_cut or box_overlaps(piece.box[None], boxes).max() > _ABOUT_THERE
            ]
        objects = joined(tiles, size)
    return objects


def _check_model(manifest: Manifest, sides: list[int]) -> None:
    signature = Signature.of(manifest)
    for spec in signature.further:
        if spec.kind != VOCABULARY:
            raise InputError(
                f"the input {spec.name!r} goes with a whole image, and cannot be cut into tiles\n"
                "  Cut both yourself, and leave out --tile."
            )
    if signature.takes_proposals or any(
        s.kind == "box" and s.shape[-1] == 5 for s in signature.outputs
    ):
        raise InputError(
            "tiles cannot be joined for a model that takes proposals or gives rotated boxes\n"
            "  Cut the image yourself, and leave out --tile."
        )
    if manifest.static and manifest.static != sides:
        raise InputError(
            "this artifact takes one size\n  Use --tile {}x{}.".format(*manifest.static)
        )
