"""Finds the images under the paths a user names, and their entries in side files."""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from d2trace.errors import InputError
from d2trace.runtime.bulk.video import is_video
from d2trace.runtime.coco.annotations import read_json
from d2trace.runtime.images.reading import SUFFIXES
from d2trace.signature import Signature

_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"\xffO\xffQ", b"\0\0\0\x0cjP  ")
_BMP_HEADERS = [size.to_bytes(4, "little") for size in (12, 40, 52, 56, 64, 108, 124)]


def common_folder(inputs: Sequence[str]) -> str:
    """The deepest folder that holds all the inputs."""
    try:
        return os.path.commonpath(list(map(folder_of, inputs)))
    except ValueError as error:
        raise InputError(
            "the inputs are on several drives, so no one folder can mirror them\n"
            "  Run the command once for each drive."
        ) from error


def folder_of(path: str) -> str:
    return os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path))


def as_text(name: str) -> str:
    """A file's name as its owner reads it. In an ASCII locale, Python escapes its other letters."""
    return name.encode(errors="surrogateescape").decode(errors="surrogateescape")


def find_images(inputs: Sequence[str], *skip: Path) -> Iterator[str]:
    """Named files, and the images under named folders, in name order. Each comes once, however
    many paths lead to its folder.

    Hidden entries and the folders `skip` are passed over. A folder that cannot be listed is
    yielded like a file, so that it is reported as unreadable rather than missed.
    """
    for path in inputs:
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist\n  Name an image, or a folder of images.")
    search, empty = _Search(inputs, skip), True
    for path in inputs:
        for file in search.under(path):
            empty = False
            yield file
    if empty:
        advice = "A video must be named itself." if search.met_video else "Check the path."
        raise InputError(f"no images in {', '.join(inputs)}\n  {advice}")


class _Search:
    """It remembers folders and named files only, so its memory does not grow with the images."""

    def __init__(self, inputs: Sequence[str], skip: Sequence[Path]) -> None:
        self._roots = [_real(path) for path in inputs if os.path.isdir(path)]
        self._named = {_place(path) for path in inputs if not os.path.isdir(path)}
        self._seen: set[Path] = set()
        self._skip = list(map(_real, skip))
        self.met_video = False

    def under(self, path: str) -> Iterator[str]:
        if os.path.isdir(path):
            yield from self._walk(path)
        elif self._is_new(_place(path)):
            yield path

    def _is_new(self, place: Path) -> bool:
        is_new = place not in self._seen
        self._seen.add(place)
        return is_new

    def _walk(self, folder: str) -> Iterator[str]:
        real = _real(folder)
        if any(map(real.is_relative_to, self._skip)) or not self._is_new(real):
            return
        try:
            names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        except OSError:
            yield folder
            return
        for name in names:
            path = os.path.join(folder, name)
            if os.path.isdir(path):
                if not (os.path.islink(path) and self._is_reached_directly(_real(path))):
                    yield from self._walk(path)
            elif os.path.splitext(name)[1].lower() in SUFFIXES or _starts_like_image(path):
                if not self._named or real / name not in self._named or self._is_new(real / name):
                    yield path
            else:
                self.met_video |= is_video(path)

    def _is_reached_directly(self, folder: Path) -> bool:
        """Its images then keep their own paths, and not those through a link."""
        return any(
            folder.is_relative_to(root)
            and not any(part.startswith(".") for part in folder.relative_to(root).parts)
            for root in self._roots
        )


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _place(file: str) -> Path:
    """A link to a file counts as an image of its own, as data sets are often made of links."""
    return _real(os.path.dirname(file)) / os.path.basename(file)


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
        self._entries: dict[tuple[str, ...], Any] = {}
        for name, entry in entries.items():
            if self._entries.setdefault(_parts(name), entry) != entry:
                raise InputError(f"{source} lists {name} twice\n  Keep one of its entries.")
        self._source = source
        self._users: dict[tuple[str, ...], str] = {}

    def __getitem__(self, file: str) -> Any:
        if (key := self.claim(file)) is None:
            raise InputError(f"{file} is not listed in {self._source}\n  Add it, or leave it out.")
        return self._entries[key]

    def claim(self, file: str) -> tuple[str, ...] | None:
        """The file's key, which no other file may match."""
        path = os.path.abspath(file)
        parts = _parts(as_text(path))
        for key in (parts[start:] for start in range(len(parts))):
            if key in self._entries:
                first = self._users.setdefault(key, path)
                if first != path:
                    raise InputError(
                        f"{file} and {first} both match {'/'.join(key)} in {self._source}\n"
                        "  Name only the folder that it describes."
                    )
                return key
        return None


def _parts(name: str) -> tuple[str, ...]:
    """The same for Windows' slashes, and for macOS's accents, which it stores apart."""
    return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/")).parts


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
