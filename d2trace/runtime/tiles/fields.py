"""Moves the points in a model's own fields from a tile's pixels into the image's.

Nothing states which of a field's numbers are coordinates, so the model is asked: an object is
shown to it at several places in a tile, and a coordinate is what moves with the object.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from d2trace.errors import InputError
from d2trace.runtime.detections import Detections
from d2trace.runtime.tiles.seams import Piece, box_overlaps

Detect = Callable[[Iterable[np.ndarray]], Iterator[Detections]]
Roles = dict[str, np.ndarray]  # for each field, one of these for each number in a row
_UNKNOWN, _STAYS, _X, _Y = range(4)
_NO_POINT = (0, -1)  # what models write for a point that is absent, besides NaN
# Where the object is put, as shares of its room: evenly spread, and on no grid of the network's.
_PLACES = 0.1 + 0.8 * (np.arange(1, 13)[:, None] * (0.7549, 0.5698) % 1)
_LEAST_VIEWS, _VIEWS_TO_FIT = 3, 8
_MOST_WITNESSES, _MOST_TRIES = 16, 6
_SAME_BOX = 0.7  # IoU
_SLOPE_LIMIT = 0.03  # how far from one pixel for each pixel a coordinate may move
_CHANCE = 1e-4  # that noise in any of a field's numbers passes for a movement


def moved_fields(
    names: list[str], objects: list[Piece], pixels: np.ndarray, detect: Detect, roles: Roles
) -> dict[str, np.ndarray]:
    """`roles` holds what is known for tiles of this size, and gains what is learned here."""
    fields = {name: np.array([one.rows[name] for one in objects]) for name in names}
    corners = np.array([one.window[:2] for one in objects])
    flat = {name: values.reshape(len(objects), -1) for name, values in fields.items()}
    to_move = {
        name: _is_given(values) & corners.any(1, keepdims=True) for name, values in flat.items()
    }
    for name, values in flat.items():
        roles.setdefault(name, np.full(values.shape[1], _UNKNOWN))

    tried: list[int] = []
    while True:
        in_doubt = {name: (to_move[name] & (roles[name] == _UNKNOWN)).any(1) for name in names}
        if not len(rows := np.flatnonzero(np.any(list(in_doubt.values()), 0))):
            break
        if len(tried) == _MOST_TRIES or not (
            untried := [n for n in rows.tolist() if n not in tried]
        ):
            raise InputError(
                f"cannot tell whether {', '.join(n for n in names if in_doubt[n].any())} holds "
                "coordinates, as no object is found steadily when moved within its tile\n"
                "  Use a larger --tile or a higher --score-threshold, or leave out --tile."
            )
        tried.append(max(untried, key=lambda row: _promise(objects[row])))
        _learn(roles, objects[tried[-1]], pixels, detect)

    for name, values in flat.items():
        for axis, role in enumerate((_X, _Y)):
            rows, columns = np.nonzero(to_move[name] & (roles[name] == role))
            values[rows, columns] += corners[rows, axis].astype(values.dtype)
    return {name: values.reshape(fields[name].shape) for name, values in flat.items()}


def _is_given(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & ~np.isin(values, _NO_POINT) & (values.dtype != bool)


def _promise(one: Piece) -> float:
    """A sure object is found again, and a small one can be moved far."""
    shares = (one.box[2:] - one.box[:2]) / np.subtract(one.window[2:], one.window[:2])
    return float(one.rows["scores"] * (1 - shares.max()))


def _learn(roles: Roles, subject: Piece, pixels: np.ndarray, detect: Detect) -> None:
    x0, y0, x1, y1 = subject.window
    crop = pixels[y0:y1, x0:x1]
    sides = np.array([x1 - x0, y1 - y0])
    box = subject.box - [x0, y0] * 2
    shifts = (_PLACES * (sides - (box[2:] - box[:2])) - box[:2]).round().astype(int)
    shifts = np.vstack([[0, 0], shifts])
    views = list(detect(np.roll(crop, shift, (1, 0)) for shift in shifts))
    # The subject, and the surest of the objects that move along with it.
    order = np.lexsort((-views[0].scores, box_overlaps(box[None], views[0].boxes)[0] < _SAME_BOX))
    tracks = [_track(row, views, shifts) for row in order[:_MOST_WITNESSES]]
    tracks = [track for track in tracks if len(track) >= _LEAST_VIEWS and 0 in track]
    for name, known in list(roles.items()) if tracks else ():
        voters, is_x, is_y, follows = counts = np.zeros((4, len(known)), int)
        was_given = np.zeros(len(known), bool)
        for track in tracks:
            values = np.array([views[n].outputs[name][row].ravel() for n, row in track.items()])
            low, high = views[0].boxes[track[0]].reshape(2, 2)
            counts += _votes(values, shifts[list(track)], sides, (high - low).max() / 3)
            was_given |= _is_given(values).mean(0) > 0.5
        found = np.select([2 * is_x > voters, 2 * is_y > voters, voters > 0], [_X, _Y, _STAYS])
        if ((found == _STAYS) & ((2 * follows >= voters) | (3 * (is_x + is_y) >= voters))).any():
            raise InputError(
                f"the model's field {name} depends on where an object is, and is not in the "
                "image's pixels, so tiles cannot be joined\n  If it is in the resized image's, "
                "use a --tile that the model does not resize. Otherwise make the model give "
                "pixels, or leave out --tile."
            )
        known = np.where(known == _UNKNOWN, found, known)
        if known.max(initial=0) == _STAYS and known[was_given].all():
            known[:] = _STAYS  # with no coordinate beside it, a 0 is no absent point
        roles[name] = known


def _track(row: int, views: list[Detections], shifts: np.ndarray) -> dict[int, int]:
    """For a detection of the first view: its row in each view that has it."""
    track, first = {}, views[0]
    for number, (view, shift) in enumerate(zip(views, shifts)):
        overlaps = box_overlaps(first.boxes[[row]] + np.tile(shift, 2), view.boxes)[0]
        overlaps *= view.classes == first.classes[row]
        if overlaps.max(initial=0) > _SAME_BOX:
            track[number] = int(overlaps.argmax())
    return track


def _votes(values: np.ndarray, shifts: np.ndarray, sides: np.ndarray, scatter: float) -> np.ndarray:
    """Four flags for each of one object's numbers, as `_fit` gives them. None is set for a number
    that is mostly absent. `values` has a row for each shift."""
    given, votes = _is_given(values), np.zeros((4, values.shape[1]), bool)
    if len(values) < _VIEWS_TO_FIT:  # enough only to see that a number is the same in each
        votes[0] = (given & (values == values[0])).all(0)
        return votes
    # Numbers that are given in the same views are fitted together.
    patterns = 2 ** np.arange(len(given)) @ given
    for pattern in np.unique(patterns[given.sum(0) > len(given) / 2]):
        columns = np.flatnonzero(patterns == pattern)
        rows = given[:, columns[0]]
        chance = _CHANCE / values.shape[1]
        votes[:, columns] = _fit(values[rows][:, columns], shifts[rows], sides, scatter, chance)
    return votes


def _fit(
    values: np.ndarray, shifts: np.ndarray, sides: np.ndarray, scatter: float, chance: float
) -> list[np.ndarray]:
    """Whether the views settle it, whether it is an x, whether it is a y, and whether it follows
    the object's place in any way. A point may be off by `scatter` pixels from view to view."""
    changes, moves = values - values.mean(0, float), shifts - shifts.mean(0)
    solver, freedom = np.linalg.pinv(moves), max(len(moves) - 3, 1)
    slopes = solver @ changes
    rest = ((changes - moves @ slopes) ** 2).sum(0)
    noise = np.sqrt(rest / freedom)
    margins = _SLOPE_LIMIT + 4 * np.linalg.norm(solver, axis=1)[:, None] * noise
    may_be_x, may_be_y = ((np.abs(slopes - unit[:, None]) < margins).all(0) for unit in np.eye(2))
    unexplained = (rest + 1e-12) / ((changes**2).sum(0) + 1e-12)
    is_real = unexplained ** (freedom / 2) < chance  # the F test, for two slopes
    is_x, is_y = is_real & may_be_x & ~may_be_y, is_real & may_be_y & ~may_be_x
    is_open = (may_be_x | may_be_y) & (noise < scatter) & ~(is_x | is_y)
    # A coordinate in any unit changes by 1 or more across a tile.
    follows = is_real & (unexplained < 0.1) & (sides @ np.abs(slopes) > 0.5)
    return [~is_open, is_x, is_y, follows & ~is_open]
