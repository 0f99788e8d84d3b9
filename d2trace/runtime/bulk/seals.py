"""A picture's proof that d2trace wrote it and nobody has edited it: a checksum inside the file.

Other programs read every file in a folder of pictures, so no record may lie beside them.
"""

import hashlib
import struct
import zlib
from pathlib import Path

from d2trace.runtime.bulk.authorship import is_empty, refusal

_MARK = b"d2trace\0"
_TEXT_SIZE = len(_MARK) + 64  # and a SHA-256 digest
_BLOCK = 1 << 20


def seal(draft: Path, suffix: str) -> None:
    start = _start(suffix, draft.stat().st_size)
    text = _MARK + _digest(draft, start, 0)
    with draft.open("r+b") as file:
        file.seek(start)
        rest = file.read()
        file.seek(start)
        file.write(_wrapped(text, suffix) + rest)


def is_sealed(path: Path) -> bool:
    found, start = _seal_in(path)
    return _MARK in found and found == _wrapped(
        _MARK + _digest(path, start, len(found)), path.suffix
    )


def require_replaceable(path: Path) -> None:
    if path.exists() and not (is_empty(path) or is_sealed(path)):
        raise refusal(path, was_ours=_MARK in _seal_in(path)[0])


def _start(suffix: str, size: int) -> int:
    """Where the seal goes in a file of `size` bytes."""
    # After the header that Pillow writes; an MP4 has offsets, so nothing in it may move.
    return {".png": 33, ".mp4": size}.get(suffix.lower(), 20)


def _wrapped(text: bytes, suffix: str) -> bytes:
    """As what each format's readers pass over: a text chunk, a free box, a comment."""
    if suffix.lower() == ".png":
        chunk = b"tEXt" + text
        return struct.pack(">I", len(text)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    if suffix.lower() == ".mp4":
        return struct.pack(">I", len(text) + 8) + b"free" + text
    return b"\xff\xfe" + struct.pack(">H", len(text) + 2) + text


def _seal_in(path: Path) -> tuple[bytes, int]:
    if not path.is_file():
        return b"", 0
    length = len(_wrapped(bytes(_TEXT_SIZE), path.suffix))
    start = _start(path.suffix, max(path.stat().st_size - length, 0))
    with path.open("rb") as file:
        file.seek(start)
        return file.read(length), start


def _digest(path: Path, start: int, length: int) -> bytes:
    """Of the file without the `length` bytes at `start`."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(min(_BLOCK, start - file.tell())):
            digest.update(block)
        file.seek(start + length)
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest().encode()
