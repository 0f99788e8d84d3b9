"""Runs predictors over many files in bounded memory, decoding the next ones meanwhile."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from d2trace.errors import D2TraceError, InputError, TooLargeError
from d2trace.runtime.bulk.files import FileIndex, as_text
from d2trace.runtime.bulk.video import Moment, frames, is_video
from d2trace.runtime.detections import Detections
from d2trace.runtime.images.reading import ImageSource, read_image
from d2trace.runtime.pool import PredictorPool
from d2trace.runtime.predictor import Predictor

Reader = Callable[[ImageSource], np.ndarray]
_DECODERS = 2
_NO_MEMORY = ("allocate", "bad_alloc", "out of memory")  # in the words of the runtimes


class OutOfMemory(TooLargeError):
    def __init__(self) -> None:
        super().__init__("out of memory\n  Use --tile or a larger machine, or shrink it.")


@dataclass
class Item:
    """An image or a frame on its way. With neither `found` nor `error` at the end, it was not
    wanted. `stamp` tells the state of its file before it was read."""

    file: str
    pixels: np.ndarray | None = None
    found: Detections | None = None
    error: D2TraceError | None = None
    moment: Moment | None = None
    stamp: str = ""


def decode_ahead(
    files: Iterable[str],
    read: Reader | int,
    wanted: Callable[[Item], bool] = lambda item: True,
    as_stored: bool = False,
) -> Iterator[Item]:
    """The pixels or the error of each, in order. Pillow releases the GIL, so threads do overlap.

    `read` is a predictor's, or the number of 8-bit channels. For `as_stored`, see `frames`.
    """
    read = partial(read_image, channels=read) if isinstance(read, int) else read
    with ThreadPoolExecutor(_DECODERS) as pool:
        jobs = (
            partial(pool.submit, _decode, item, source if wanted(item) else None, read)
            for file in files
            for item, source in _sources(file, as_stored)
        )
        yield from _in_order(jobs, _DECODERS)


def predict_each(
    model: Predictor | PredictorPool, items: Iterable[Item], proposals: FileIndex | None = None
) -> Iterator[Item]:
    """Fill in `found`, or `error` for an image that is refused or fails, and go on."""
    rest = iter(items)
    groups = iter(lambda: list(islice(rest, model.manifest.batch or 1)), [])
    if isinstance(model, PredictorPool):
        jobs = (
            partial(model.submit, partial(_detect, group=one, proposals=proposals))
            for one in groups
        )
        yield from _in_order(jobs, model.workers)
    else:
        for group in groups:
            yield from _detect(model, group, proposals)


def describe(error: Exception, file: str) -> str:
    """The error's message, with the file named once."""
    return as_text(str(error) if file in str(error) else f"{file}: {error}")


def _in_order(jobs: Iterable[Callable[[], "Future[list[Item]]"]], ahead: int) -> Iterator[Item]:
    """Calling a job starts it."""
    rest = iter(jobs)
    pending = deque((job, job()) for job in islice(rest, ahead))
    while pending:
        pending.extend((job, job()) for job in islice(rest, 1))
        job, future = pending.popleft()
        items = future.result()
        if any(isinstance(item.error, OutOfMemory) for item in items):
            # Another image may have taken the memory, so these get a turn alone.
            wait([other for _, other in pending])
            items = job().result()
        yield from items


def _sources(file: str, as_stored: bool) -> Iterator[tuple[Item, ImageSource | None]]:
    if not is_video(file):
        yield Item(file), file
        return
    try:
        for moment, picture in frames(file, as_stored):
            yield Item(file, moment=moment), picture
    except InputError as error:
        yield Item(file, error=error), None


def _decode(item: Item, source: ImageSource | None, read: Reader) -> list[Item]:
    try:
        if source is not None:
            item.pixels, item.error = read(source), None
    except InputError as error:
        item.error = error
    except MemoryError:
        item.error = OutOfMemory()
    return [item]


def _detect(predictor: Predictor, group: list[Item], proposals: FileIndex | None) -> list[Item]:
    ready = [(item, item.pixels) for item in group if item.pixels is not None]
    if len(ready) > 1:
        with suppress(Exception):  # Trying each alone, below, finds the image at fault.
            for (item, _), found in zip(ready, predictor.batch(rgb for _, rgb in ready)):
                item.found = found
    for item, rgb in ready:
        try:
            if item.found is None:
                item.found = predictor(rgb, proposals[item.file] if proposals else None)
            item.error = None  # of a first try
        except D2TraceError as error:
            item.error = error
        except Exception as error:  # Stopping would stop each resume too.
            cause = f"{type(error).__name__}: {error}"
            is_memory = isinstance(error, MemoryError) or any(map(cause.count, _NO_MEMORY))
            item.error = OutOfMemory() if is_memory else D2TraceError(f"the model failed: {cause}")
    return group
