"""Gives requests their turn at the model, so that together they keep to the server's limits."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from d2trace.errors import InputError, TooLargeError
from d2trace.free_memory import release_free_memory
from d2trace.origins import without_paths
from d2trace.runtime.detections import Detections
from d2trace.runtime.pool import PredictorPool, release_memory
from d2trace.runtime.predictor import Predictor
from d2trace.serving.limits import Limits
from d2trace.serving.uploads import IN_MEMORY, Upload, Uploads, busy, spool
from d2trace.signature import as_keywords

_KEPT_PIXELS = 1920 * 1088  # up to this size, a worker keeps its memory for the next image


@dataclass(frozen=True)
class Call:
    """`inputs` are by name, the image too. `write` fills the answer, and gives its headers."""

    inputs: dict[str, Any]
    score_threshold: float | None
    write: Callable[[Detections, IO[bytes]], dict[str, str]]


Parse = Callable[[Upload], Call]


class Gate:
    """A request takes a place in the queue only once it has arrived whole, and leaves it before
    its answer is sent. So a slow client holds up no other."""

    def __init__(self, pool: PredictorPool, limits: Limits) -> None:
        self._pool, self._limits = pool, limits
        self._places = pool.workers + limits.queue
        self._uploads = Uploads(limits, self._places)

    async def answer(self, request: Request, parse: Parse) -> Response:
        try:
            self._check_place()
            async with self._uploads.received(request) as upload:
                self._check_place()
                self._places -= 1
                try:
                    return await self._in_turn(upload, parse)
                finally:
                    self._places += 1
        except HTTPException:
            raise
        except TooLargeError as error:
            advice = "\n  The server's --max-megapixels sets that." * ("megapixels" in str(error))
            raise HTTPException(413, without_paths(str(error)) + advice) from error
        except InputError as error:
            raise HTTPException(400, without_paths(str(error))) from error
        except Exception as error:
            logging.getLogger("d2trace").exception("a request failed")
            raise HTTPException(500, "the request failed; the server's log says why") from error

    def _check_place(self) -> None:
        if self._places < 1:
            raise busy()

    async def _in_turn(self, upload: Upload, parse: Parse) -> Response:
        """Each worker has an equal share of the limits. A request that needs more runs alone."""
        pool, work = self._pool, partial(self._work, upload, parse)
        pixels = round(self._limits.megapixels * 1e6)
        if pool.workers > 1 and upload.size <= self._limits.megabytes * 1e6 / pool.workers:
            try:
                return await asyncio.wrap_future(pool.submit(partial(work, pixels // pool.workers)))
            except TooLargeError:  # told by its header, before any decoding
                pass
        return await asyncio.wrap_future(pool.submit(partial(work, pixels), alone=True))

    def _work(self, upload: Upload, parse: Parse, pixels: int, predictor: Predictor) -> Response:
        upload.file.seek(0)
        call, is_large = parse(upload), False
        try:
            image = _read(predictor, call.inputs.pop(predictor.signature.image.name), pixels)
            is_large = image.shape[0] * image.shape[1] > _KEPT_PIXELS
            found = predictor(
                image, **as_keywords(call.inputs), score_threshold=call.score_threshold
            )
            with ExitStack() as unless_sent:
                headers = call.write(found, file := unless_sent.enter_context(spool()))
                unless_sent.pop_all()
            return StreamingResponse(
                _pieces(file), headers={**headers, "Content-Length": str(file.tell())}
            )
        finally:
            if is_large:
                release_memory(predictor)


def _read(predictor: Predictor, source: Any, pixels: int) -> np.ndarray:
    """A large image is decoded only once the worker has let go of what it kept."""
    with suppress(TooLargeError):
        return predictor.read(source, min(pixels, _KEPT_PIXELS))
    release_memory(predictor)
    image = predictor.read(source, pixels)
    release_free_memory()  # the decoder's
    return image


async def _pieces(file: IO[bytes]) -> AsyncIterator[bytes]:
    with file:
        file.seek(0)
        while piece := file.read(IN_MEMORY):
            yield piece
