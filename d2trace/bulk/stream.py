"""Runs a predictor over many files in bounded memory, decoding the next ones meanwhile."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from d2trace.bulk.files import FileIndex
from d2trace.errors import D2TraceError, InputError
from d2trace.runtime.detections import Detections
from d2trace.runtime.images import read_image
from d2trace.runtime.predictor import Predictor

_DECODERS = 2


@dataclass
class Item:
    """One file on its way. With neither `found` nor `error` at the end, it was not wanted."""

    file: str
    pixels: np.ndarray | None = None
    found: Detections | None = None
    error: D2TraceError | None = None


def decode_ahead(
    files: Iterable[str], channels: int = 3, wanted: Callable[[str], bool] = lambda file: True
) -> Iterator[Item]:
    """Each file's pixels or error, in order. Pillow releases the GIL, so threads do overlap."""
    with ThreadPoolExecutor(_DECODERS) as pool:
        pending: deque[Future[Item]] = deque()
        for file in files:
            work = partial(_decode, channels=channels) if wanted(file) else Item
            pending.append(pool.submit(work, file))
            if len(pending) > _DECODERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def predict_each(
    predictor: Predictor, items: Iterable[Item], proposals: FileIndex | None = None
) -> Iterator[Item]:
    """Fill in `found`, or `error` for an image that is refused or fails, and go on."""
    items = iter(items)
    while group := list(islice(items, predictor.manifest.batch or 1)):
        ready = [(item, item.pixels) for item in group if item.pixels is not None]
        if len(ready) > 1:
            with suppress(Exception):  # Trying each alone, below, finds the image at fault.
                for (item, _), found in zip(ready, predictor.batch(rgb for _, rgb in ready)):
                    item.found = found
        for item, rgb in ready:
            try:
                if item.found is None:
                    item.found = predictor(rgb, proposals[item.file] if proposals else None)
            except D2TraceError as error:
                item.error = error
            except Exception as error:  # Such as no memory. Stopping would stop each resume too.
                item.error = D2TraceError(f"the model failed: {type(error).__name__}: {error}")
        yield from group


def describe(error: Exception, file: str) -> str:
    """The error's message, with the file named once."""
    return str(error) if file in str(error) else f"{file}: {error}"


def _decode(file: str, channels: int) -> Item:
    try:
        return Item(file, read_image(file, channels))
    except InputError as error:
        return Item(file, error=error)
