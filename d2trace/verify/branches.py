"""Gets the model to take both sides of each branch on data, and says where it could not."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from d2trace.errors import VerificationError
from d2trace.tracing.watch import Side
from d2trace.verify.scenes import resized

# An empty result counts as a side of no branch, so that one twin can force both kinds.
WITHOUT: dict[str, Side] = {"detections": (-1, False), "segments": (-2, False)}
_BY_A_TWIN = ", but a second export with a threshold at 1 did, and agreed"


def unusual_images(
    smallest: np.ndarray, largest: np.ndarray, fullest: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Images that are likely to hold nothing, or a great deal; the quickest first."""
    for shade in (0, 255, 128):
        yield "blank", np.full(smallest.shape, shade, np.uint8)
    yield "noise", np.random.default_rng(0).integers(0, 256, smallest.shape, np.uint8)
    yield "blank", np.full(largest.shape, 255, np.uint8)
    height, width = largest.shape[:2]
    for count in (3, 6):
        tile = resized(fullest, (-(-height // count), -(-width // count)))
        tiles = np.tile(tile, (count, count, 1))[:height, :width]
        # Equal tiles would give equal scores.
        fade = np.linspace(1, 0.85, height)[:, None, None] * np.linspace(1, 0.93, width)[:, None]
        yield "mosaic", (tiles * fade).astype(fullest.dtype)


def untaken(branches: Sequence[dict[str, Any]], taken: set[Side]) -> set[Side]:
    sides = {
        (number, outcome)
        for number, branch in enumerate(branches)
        for outcome in (True, False)
        if branch["handling"] != "checked"  # the other side raises
    }
    return sides - taken


def required(branches: Sequence[dict[str, Any]]) -> set[Side]:
    """The sides that the graph does not hold as written, so that eager must take them."""
    marked = [(n, one["must_take"]) for n, one in enumerate(branches) if "must_take" in one]
    return {(number, word == "true") for number, word in marked}


def gaps(
    branches: Sequence[dict[str, Any]], taken: set[Side], forced: Collection[Side] = ()
) -> list[str]:
    """For the report. Raises if a required side was neither taken, nor `forced` in a twin."""
    lines = []
    for side in sorted(untaken(branches, taken)):
        branch, word = branches[side[0]], str(side[1]).lower()
        place = f"{branch['file']}:{branch['line']}"
        if side in required(branches) and side not in forced:
            raise VerificationError(
                "the export is right only if the code after this branch does the same for no rows "
                f"as for an empty result, and no image made its test {word}\n"
                f"  {place}\n    {branch['code']}\n"
                "  Pass --sample-image with a picture in which the model finds nothing."
            )
        twin = _BY_A_TWIN * (side in forced)
        lines.append(f"`{branch['code']}` at {place}, where it is {word}: no image got there{twin}")
    return lines


def never_empty(missing: Collection[Side], forced: Collection[Side]) -> list[str]:
    return [
        f"a result without {what}: no image gave one{_BY_A_TWIN * (side in forced)}"
        for what, side in WITHOUT.items()
        if side in missing
    ]


def unchecked(branches: Sequence[dict[str, Any]]) -> list[str]:
    """Notes for a graph that is not verified, on what only verification would have shown."""
    return [
        f"the graph assumes that the code after `{branch['code']}` ({branch['file']}:"
        f"{branch['line']}) does the same for no rows; only verification checks that"
        for branch in branches
        if "must_take" in branch
    ]
