"""JSON with long lists of numbers, a piece at a time. As Python's objects, they would take up to
forty times the memory of their text."""

import base64
import json
import re
from contextlib import suppress
from typing import IO, Any

import numpy as np

from d2trace.errors import TooLargeError
from d2trace.runtime.records import to_json

_DATA = re.compile(rb'"data"\s*:\s*(\[(?:[-+.\deE,\s\[\]]*|\s*"[\w+/=\\]*"\s*)\])')
_STRING = re.compile(rb'\[\s*"')
_PIECE = re.compile(rb"[^,].{0,262144}[^,]*", re.DOTALL)
_MOST_TEXT, _MOST_LISTS = 1_000_000, 100
_VALUES_AT_ONCE = 1 << 16


def load(body: bytes, end: int) -> Any:
    """Of `body[:end]`. Each "data" that lists numbers, or one file in base64, stays text."""
    view, start = memoryview(body), 0
    around: list[Any] = []
    lists: list[memoryview] = []
    for match in _DATA.finditer(body, 0, end):
        around += [view[start : match.start(1)], b'{"list": %d}' % len(lists)]
        lists.append(view[match.start(1) : (start := match.end(1))])
        if len(lists) > _MOST_LISTS:
            raise ValueError(f"it has over {_MOST_LISTS} inputs")
    around.append(view[start:end])
    if sum(map(len, around)) > _MOST_TEXT:
        raise TooLargeError(
            f"the request has over {_MOST_TEXT / 1e6:g} MB of JSON besides its numbers\n"
            "  Send an image file in base64, as binary data, or to /predict."
        )

    def restored(one: dict[str, Any]) -> Any:
        is_mark = list(one) == ["list"] and one["list"] in range(len(lists))
        return lists[one["list"]] if is_mark else one

    return json.loads(b"".join(around), object_hook=restored)


def numbers(text: Any, dtype: str) -> np.ndarray | None:
    """The values of a flat or nested list from `load`. None if they are not of that type."""
    if not isinstance(text, memoryview) or _STRING.match(text):
        return None
    pieces = [np.zeros(0, dtype)]
    for piece in _PIECE.finditer(text):
        values = np.array(json.loads(b"[%b]" % piece[0].translate(None, b"[]")), float)
        with np.errstate(all="ignore"):
            pieces.append(values.astype(dtype))
        if pieces[-1].dtype.kind != "f" and (pieces[-1] != values).any():
            return None
    return np.concatenate(pieces)


def from_base64(text: Any) -> bytes | None:
    """The one file in a list from `load`. None if it holds anything else."""
    if isinstance(text, memoryview) and _STRING.match(text):
        with suppress(ValueError):
            return base64.b64decode(json.loads(bytes(text))[0].replace("\n", ""), validate=True)
    return None


def write_numbers(values: np.ndarray, file: IO[bytes]) -> None:
    """As a flat list."""
    flat = values.ravel()
    file.write(b"[")
    for first in range(0, len(flat), _VALUES_AT_ONCE):
        text = to_json(flat[first : first + _VALUES_AT_ONCE].tolist())[1:-1]
        file.write(b", " * (first > 0) + text.encode())
    file.write(b"]")
