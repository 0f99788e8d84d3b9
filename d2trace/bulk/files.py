"""Finds the images under the paths a user names, and their entries in side files."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from d2trace.errors import InputError
from d2trace.runtime.annotations import read_json
from d2trace.runtime.images import SUFFIXES
from d2trace.signature import Signature

_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"\xffO\xffQ", b"\0\0\0\x0cjP  ")
_BMP_HEADERS = [size.to_bytes(4, "little") for size in (12, 40, 52, 56, 64, 108, 124)]


def common_folder(inputs: Sequence[str]) -> str:
    """The deepest folder that holds all the inputs."""
    return os.path.commonpath(list(map(folder_of, inputs)))


def folder_of(path: str) -> str:
    return os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path))


def find_images(inputs: Sequence[str], skip: Path | None = None) -> Iterator[str]:
    """Named files, and the images under named folders, in name order.

    Hidden entries and the folder `skip` are passed over. A folder that cannot be listed is yielded
    like a file, so that it is reported as unreadable rather than missed.
    """
    for path in inputs:
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist\n  Name an image, or a folder of images.")
    skipped = frozenset({os.path.realpath(skip)} if skip else ())
    empty = True
    for path in dict.fromkeys(inputs):
        for file in _walk(path, skipped) if os.path.isdir(path) else [path]:
            empty = False
            yield file
    if empty:
        raise InputError(f"no images in {', '.join(inputs)}\n  Check the path.")


def _walk(folder: str, skipped: frozenset[str]) -> Iterator[str]:
    skipped |= {os.path.realpath(folder)}  # A link to a folder above would never end.
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        yield folder
        return
    for name in names:
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            if os.path.realpath(path) not in skipped:
                yield from _walk(path, skipped)
        elif os.path.splitext(name)[1].lower() in SUFFIXES or _starts_like_image(path):
            yield path


def _starts_like_image(path: str) -> bool:
    """For files without an image's extension. Not TIFF: camera raw files start the same way."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            start = file.read(18)
    except OSError:
        return False
    is_bmp = start[:2] == b"BM" and start[14:] in _BMP_HEADERS
    return is_bmp or start.startswith(_MAGIC) or start[8:12] in (b"WEBP", b"avif", b"heic")


class FileIndex:
    """Entries of a side file, whose keys are the last parts of image paths."""

    def __init__(self, entries: Mapping[str, Any], source: object) -> None:
        self._entries = {
            PurePosixPath(name.replace("\\", "/")).parts: entry for name, entry in entries.items()
        }
        self._source = source
        self._users: dict[tuple[str, ...], str] = {}

    def __getitem__(self, file: str) -> Any:
        path = os.path.abspath(file)
        parts = Path(path).parts
        for key in (parts[start:] for start in range(len(parts))):
            if key in self._entries:
                first = self._users.setdefault(key, path)
                if first != path:
                    raise InputError(
                        f"{file} and {first} both match {'/'.join(key)} in {self._source}\n"
                        "  Name only the folder that it describes."
                    )
                return self._entries[key]
        raise InputError(f"{file} is not listed in {self._source}\n  Add it, or leave it out.")


def read_proposals(path: str | os.PathLike[str] | None, signature: Signature) -> FileIndex | None:
    """The proposals of each image, for the models that take them."""
    example = '{"image.jpg": [[x0, y0, x1, y1], ...], ...}'
    if not signature.side_inputs:
        if path is not None:
            raise InputError("this model takes no proposals\n  Leave out --proposals.")
        return None
    if path is None:
        raise InputError(f"this model needs proposals\n  Add --proposals FILE, with {example}")
    entries = read_json(path)
    if not isinstance(entries, dict):
        raise InputError(f"{path} does not hold proposals by file name\n  Write {example}")
    return FileIndex(entries, path)
