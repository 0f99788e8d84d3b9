"""Runs predictors over many files in bounded memory, decoding the next ones meanwhile."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TypeVar

import numpy as np

from d2trace.bulk.files import FileIndex
from d2trace.bulk.video import Moment, frames, is_video
from d2trace.errors import D2TraceError, InputError
from d2trace.runtime.detections import Detections
from d2trace.runtime.images import ImageSource, read_image
from d2trace.runtime.predictor import Predictor
from d2trace.runtime.team import Team

Done = TypeVar("Done")
_DECODERS = 2


@dataclass
class Item:
    """An image or a frame on its way. With neither `found` nor `error` at the end, it was not
    wanted."""

    file: str
    pixels: np.ndarray | None = None
    found: Detections | None = None
    error: D2TraceError | None = None
    moment: Moment | None = None


def decode_ahead(
    files: Iterable[str], channels: int = 3, wanted: Callable[[Item], bool] = lambda item: True
) -> Iterator[Item]:
    """The pixels or the error of each, in order. Pillow releases the GIL, so threads do overlap."""
    with ThreadPoolExecutor(_DECODERS) as pool:
        jobs = (
            pool.submit(_decode, item, source if wanted(item) else None, channels)
            for file in files
            for item, source in _sources(file)
        )
        yield from _in_order(jobs, _DECODERS)


def predict_each(
    model: Predictor | Team, items: Iterable[Item], proposals: FileIndex | None = None
) -> Iterator[Item]:
    """Fill in `found`, or `error` for an image that is refused or fails, and go on."""
    rest = iter(items)
    groups = iter(lambda: list(islice(rest, model.manifest.batch or 1)), [])
    if isinstance(model, Team):
        jobs = (model.submit(partial(_detect, group=one, proposals=proposals)) for one in groups)
        done = _in_order(jobs, model.workers)
    else:
        done = (_detect(model, group, proposals) for group in groups)
    for group in done:
        yield from group


def describe(error: Exception, file: str) -> str:
    """The error's message, with the file named once."""
    return str(error) if file in str(error) else f"{file}: {error}"


def _in_order(jobs: Iterable["Future[Done]"], ahead: int) -> Iterator[Done]:
    pending: deque[Future[Done]] = deque()
    for job in jobs:
        pending.append(job)
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _sources(file: str) -> Iterator[tuple[Item, ImageSource | None]]:
    if not is_video(file):
        yield Item(file), file
        return
    try:
        for moment, picture in frames(file):
            yield Item(file, moment=moment), picture
    except InputError as error:
        yield Item(file, error=error), None


def _decode(item: Item, source: ImageSource | None, channels: int) -> Item:
    try:
        item.pixels = None if source is None else read_image(source, channels)
    except InputError as error:
        item.error = error
    return item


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
        except D2TraceError as error:
            item.error = error
        except Exception as error:  # Such as no memory. Stopping would stop each resume too.
            item.error = D2TraceError(f"the model failed: {type(error).__name__}: {error}")
    return group
