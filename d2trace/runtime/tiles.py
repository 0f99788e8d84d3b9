"""Runs a model on overlapping tiles of a large image, one at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

import numpy as np

from d2trace.errors import InputError, tell
from d2trace.manifest import Manifest
from d2trace.runtime.detections import PATCHES, Detections
from d2trace.runtime.seams import MASK_SOURCES, Piece, joined, pieces_of
from d2trace.signature import Signature

Tile = int | Sequence[int]
DEFAULT_OVERLAP = 0.25
_LEAST_SIDE, _MOST_OVERLAP = 32, 0.5


@dataclass(frozen=True)
class Tiling:
    """`size` is a tile's height and width. `overlap` is the least share that neighbours have."""

    size: tuple[int, int]
    overlap: float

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
        size = pixels.shape[0], pixels.shape[1]
        spans = product(*(self._spans(size[axis], self.size[axis]) for axis in (0, 1)))
        pieces: list[list[Piece]] = []
        semantic = None
        while group := list(islice(spans, at_once)):
            crops = [np.ascontiguousarray(pixels[down, across]) for (down, _), (across, _) in group]
            for ((down, own_rows), (across, own_columns)), found in zip(group, detect(crops)):
                pieces.append(
                    pieces_of(found, (across.start, down.start, across.stop, down.stop), size)
                )
                if found.semantic is not None:
                    semantic = np.empty(size, np.int32) if semantic is None else semantic
                    semantic[down, across][own_rows, own_columns] = found.semantic[
                        own_rows, own_columns
                    ]
        objects = joined(pieces)
        outputs = {
            name: np.array([one.rows[name] for one in objects], rows.dtype).reshape(
                len(objects), *rows.shape[1:]
            )
            for name in found.row_names
            if name not in MASK_SOURCES
            for rows in [found.outputs[name]]
        }
        if found.has_masks:
            outputs[PATCHES] = np.fromiter((one.patch for one in objects), object, len(objects))
        outputs |= {} if semantic is None else {"semantic": semantic}
        return Detections(size, outputs, found.labels)

    def _spans(self, length: int, side: int) -> Iterator[tuple[slice, slice]]:
        """Along one axis: each tile, and the part of it that lies nearest to its middle."""
        count = max(math.ceil((length - side) / int(side * (1 - self.overlap))), 0) + 1
        starts = np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()
        borders = [
            0,
            *((one + side + other) // 2 for one, other in zip(starts, starts[1:])),
            length,
        ]
        for start, first, end in zip(starts, borders, borders[1:]):
            yield slice(start, min(start + side, length)), slice(first - start, end - start)


def _check_model(manifest: Manifest, sides: list[int]) -> None:
    signature = Signature.of(manifest)
    if signature.side_inputs or any(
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
    own = [spec for spec in signature.outputs if spec.kind == "plain" and spec.name != "features"]
    lost = [spec.name for spec in own if spec.per != "detection"]
    if lost := ["panoptic"] * ("panoptic" in signature.names()) + lost:
        tell(
            f"with tiles, these outputs are left out, as they describe one tile: {', '.join(lost)}"
        )
    if kept := [spec.name for spec in own if spec.per == "detection"]:
        tell(f"with tiles, these fields stay as the model gave them for a tile: {', '.join(kept)}")
