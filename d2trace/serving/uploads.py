"""Receives bodies into temporary files, so that a request takes little memory until its turn."""

import asyncio
import tempfile
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import IO

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from d2trace.errors import InputError
from d2trace.serving.limits import Limits

IN_MEMORY = 1 << 16  # bytes of a body or an answer; a longer one is on disk
_MOST_FIELDS, _FIELD_BYTES = 32, 4096
_FORM_ADVICE = "Send one image in each request, as curl -F file=@IMAGE does."


@dataclass
class Upload:
    """`file` is the body, or the one file of a form, whose other `fields` are text."""

    file: IO[bytes]
    size: int = 0
    fields: dict[str, str] = field(default_factory=dict)


def spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(IN_MEMORY)


def busy() -> HTTPException:
    return HTTPException(503, "the server is busy; try again", {"Retry-After": "1"})


class Uploads:
    """Has room for `most` bodies of the greatest size. Each takes only what has arrived of it."""

    def __init__(self, limits: Limits, most: int) -> None:
        self._limits, self._room = limits, int(most * limits.megabytes * 1e6)
        try:
            tempfile.TemporaryFile().close()
        except OSError as error:
            raise InputError(
                f"the server keeps uploads in temporary files, and cannot make one: {error}\n"
                "  Set TMPDIR to a folder that it may write to."
            ) from error

    @asynccontextmanager
    async def received(self, request: Request) -> AsyncIterator[Upload]:
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(415, "send the body as it is, or in gzip or deflate")
        body = request.stream() if encoding == "identity" else _unpacked(request.stream())
        stated = request.headers.get("content-length", "")
        self._check_length(int(stated) if stated.isdecimal() else 0)
        is_form = request.headers.get("content-type", "").lower().startswith("multipart/")
        seconds = self._limits.upload_seconds
        with ExitStack() as files:
            upload = Upload(files.enter_context(spool()))
            try:
                receive = _receive_form if is_form else _receive_body
                try:
                    chunks = self._counted(body, upload)
                    await asyncio.wait_for(receive(request, chunks, upload), seconds)
                except (asyncio.TimeoutError, ClientDisconnect) as error:
                    raise HTTPException(
                        408, f"the body took over {seconds:g} s", {"Connection": "close"}
                    ) from error
                files.enter_context(upload.file)
                yield upload
            finally:
                self._room += upload.size

    async def _counted(
        self, body: AsyncIterator[bytes], upload: Upload
    ) -> AsyncGenerator[bytes, None]:
        async for chunk in body:
            upload.size += len(chunk)
            self._room -= len(chunk)
            self._check_length(upload.size)
            if chunk and self._room < 0:
                raise busy()
            yield chunk

    def _check_length(self, length: int) -> None:
        if length > (most := self._limits.megabytes) * 1e6:
            raise HTTPException(413, f"the body is over the limit of {most:g} MB (--max-megabytes)")


async def _unpacked(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """In small pieces, so that the limits stop a body that unpacks to gigabytes."""
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either header
    try:
        async for chunk in body:
            while piece := unpacker.decompress(chunk, IN_MEMORY):
                yield piece
                chunk = unpacker.unconsumed_tail
                await asyncio.sleep(0)  # other requests get their turn
            if unpacker.unused_data:
                raise zlib.error("there is more after its end")
        if not unpacker.eof:
            raise zlib.error("it is cut off")
    except zlib.error as error:
        raise InputError(
            f"cannot unpack the body: {error}\n  Check its Content-Encoding."
        ) from error


async def _receive_body(
    _request: Request, chunks: AsyncGenerator[bytes, None], upload: Upload
) -> None:
    async for chunk in chunks:
        upload.file.write(chunk)


async def _receive_form(
    request: Request, chunks: AsyncGenerator[bytes, None], upload: Upload
) -> None:
    parser = MultiPartParser(
        request.headers, chunks, max_files=1, max_fields=_MOST_FIELDS, max_part_size=_FIELD_BYTES
    )
    parser.spool_max_size = IN_MEMORY
    try:
        parts = (await parser.parse()).multi_items()
    except (MultiPartException, ValueError) as error:
        raise InputError(f"cannot read the form: {error}\n  {_FORM_ADVICE}") from error
    files = [value.file for _, value in parts if isinstance(value, UploadFile)]
    if not files:
        raise InputError(f"the form holds no file\n  {_FORM_ADVICE}")
    upload.file = files[0]
    upload.fields = {name: value for name, value in parts if isinstance(value, str)}
