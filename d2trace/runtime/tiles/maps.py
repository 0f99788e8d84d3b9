"""What tiles give for their whole area, as one result: maps, and the segments of a panoptic one."""

from collections import Counter
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.runtime.detections import Detections
from d2trace.runtime.tiles.seams import Piece, Tiles, Window, joined, pieces_of

_WINDOWS = "tile_windows"


class TileMaps:
    """Each pixel comes from the tile that owns it. What is no map is kept for each tile."""

    def __init__(self, image_size: tuple[int, int]) -> None:
        self._size = image_size
        self._maps: dict[str, np.ndarray] = {}
        self._by_tile: dict[str, np.ndarray] = {}
        self._windows: list[Window] = []
        # Until the end, the panoptic map holds places in this list. A thing comes with its piece.
        self._segments: list[tuple[int, Piece | None]] = []
        self._loose: Tiles = {}  # the things that are no detection

    def add(self, found: Detections, window: Window, owned: Window, pieces: list[Piece]) -> None:
        maps = {} if found.semantic is None else {"semantic": found.semantic}
        if found.panoptic is not None:
            maps["panoptic"] = self._renumbered(found, window, pieces)
        for name, values in found.image_extras.items():
            # Whole numbers may be ids, which mean something else in each tile.
            if values.dtype.kind in "fb" and values.shape[-2:] == found.image_size:
                maps[name] = values
            else:
                self._by_tile[f"{name}.{len(self._windows)}"] = values
        self._windows.append(window)
        (left, top, _, _), (x0, y0, x1, y1) = window, owned
        for name, values in maps.items():
            if name not in self._maps:
                self._maps[name] = np.zeros((*values.shape[:-2], *self._size), values.dtype)
            part = values[..., y0 - top : y1 - top, x0 - left : x1 - left]
            self._maps[name][..., y0:y1, x0:x1] = part

    def outputs(self, objects: list[Piece], like: Detections) -> dict[str, np.ndarray]:
        """`objects` are the image's detections, and `like` is any tile's result."""
        outputs = self._maps | self._by_tile
        if self._by_tile:
            outputs[_WINDOWS] = np.array(self._windows)
        return outputs | self._panoptic(objects, like) if "panoptic" in outputs else outputs

    def _renumbered(self, found: Detections, window: Window, pieces: list[Piece]) -> np.ndarray:
        places = np.full(found.image_size, -1, np.int32)
        loose = self._loose[window] = []
        for segment in found.segments or ():
            if not (mask := found.panoptic == segment["id"]).any():
                continue
            piece = pieces[segment["instance_id"]] if "instance_id" in segment else None
            if segment["isthing"] and piece is None:
                ys, xs = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
                box = np.array([[xs[0], ys[0], xs[-1] + 1, ys[-1] + 1]], np.float32)
                outputs = {"boxes": box, "classes": np.array([segment["category_id"]])}
                loose += pieces_of(Detections(found.image_size, outputs), window, self._size)
                piece = loose[-1]
            places[mask] = len(self._segments)
            self._segments.append((segment["category_id"], piece))
        return places

    def _panoptic(self, objects: list[Piece], like: Detections) -> dict[str, np.ndarray]:
        """One segment for each thing and each class of stuff, numbered as the model does."""
        things = [*objects, *joined(self._loose, self._size)]
        thing_of = {part: n for n, thing in enumerate(things) for part in thing.parts}
        pixels = self._maps["panoptic"]
        areas = np.zeros(len(self._segments) + 1, np.int64)  # the last place is for no segment
        for line in pixels:
            areas += np.bincount(line % len(areas), minlength=len(areas))
        members: dict[tuple[int | None, int], list[int]] = {}
        for place, (category, piece) in enumerate(self._segments):
            if areas[place] and piece is None:
                members.setdefault((None, category), []).append(place)
            elif areas[place] and piece in thing_of:
                label = int(things[thing_of[piece]].rows["classes"])
                members.setdefault((thing_of[piece], label), []).append(place)

        is_listed, divisor = "segments" in like.outputs, like.label_divisor
        ids = np.full(len(areas), 0 if is_listed else -1, np.int32)
        rows: list[list[Any]] = []
        counts: Counter[int] = Counter()
        for (thing, category), places in members.items():
            counts[category] += (is_thing := thing is not None)
            if counts[category] >= divisor and not is_listed:
                raise InputError(
                    f"this model's panoptic ids have room for {divisor - 1} objects of a class, "
                    "and its tiles hold more\n  Cut the image into smaller ones."
                )
            number = (
                len(rows) + 1 if is_listed else category * divisor + counts[category] * is_thing
            )
            ids[places] = number
            row = thing if thing is not None and thing < len(objects) else -1
            rows.append([number, is_thing, category, row, areas[places].sum()])
        for line in pixels:  # so that no second map of the image's size is made
            line[:] = ids[line]
        return {"segments": np.array(rows, np.int64).reshape(-1, 5)} if is_listed else {}
