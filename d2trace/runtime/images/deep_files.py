"""The stored values of PNG, PNM and JPEG 2000 files over 8 bits, which Pillow cuts or rescales."""

from typing import IO, Any

import numpy as np

from d2trace.runtime.images.depth import Stored

_CODESTREAM, _FIRST_DEPTH = b"\xff\x4f\xff\x51", 42  # in JPEG 2000: a mark, and bytes after it


def read_deep(image: Any) -> Stored | None:
    """For a PIL image whose pixels have not been loaded yet. None if it is no such file."""
    reader = DEEP_READERS.get(image.format)
    return reader(image) if reader and image.tile and image.fp and not image.tell() else None


def _png(image: Any) -> Stored | None:
    if ";16" not in str(image.tile[0][3]):
        return None
    from imagecodecs import png_decode

    return Stored(np.atleast_3d(png_decode(_rest(image.fp))), 65535)


def _pnm(image: Any) -> Stored | None:
    decoder, _, start, arguments = image.tile[0]
    full = 65535 if arguments == "I;16B" else arguments[-1]
    if not isinstance(full, int) or full < 256:
        return None
    shape, content = (image.height, image.width, len(image.getbands())), _rest(image.fp, start)
    if decoder == "ppm_plain":
        return Stored(np.fromstring(content, np.uint16, sep=" ").reshape(shape), full)
    return Stored(np.frombuffer(content, ">u2", int(np.prod(shape))).reshape(shape), full)


def _jpeg_2000(image: Any) -> Stored | None:
    content = _rest(image.fp)
    is_signed, bits = divmod(content[content.index(_CODESTREAM) + _FIRST_DEPTH], 128)
    if (bits := bits + 1) <= 8:
        return None
    from imagecodecs import jpeg2k_decode

    values = np.atleast_3d(jpeg2k_decode(content, planar=False))
    return Stored(values, None if is_signed or bits > 16 else 2**bits - 1)


def _rest(file: IO[bytes], start: int = 0) -> bytes:
    file.seek(start)
    return file.read()


DEEP_READERS = {"PNG": _png, "PPM": _pnm, "JPEG2000": _jpeg_2000}
