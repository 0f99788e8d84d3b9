"""The folder of drawn pictures. It mirrors the input tree, and replaces only its own files."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, PngImagePlugin

from d2trace.bulk import video
from d2trace.bulk.files import common_folder, folder_of
from d2trace.errors import InputError

_MARK = "drawn by d2trace"
_JPEG = (".jpg", ".jpeg")
_LONGEST_NAME = 255  # bytes


class PictureFolder:
    def __init__(self, folder: Path, inputs: Sequence[str], lossless: bool = False) -> None:
        self._suffixes = (".png",) if lossless else (*_JPEG, ".png")
        self._folder, self._root = folder, common_folder(inputs)
        self._filming: tuple[Path, video.VideoWriter] | None = None
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file\n  Give --draw a folder.")
        if os.path.realpath(folder) in map(os.path.realpath, [self._root, *map(folder_of, inputs)]):
            raise InputError(f"{folder} holds the input images\n  Give --draw another folder.")
        for file in filter(video.is_video, inputs):
            if lossless:
                raise InputError("a video would blur the numbers in that style\n  Use parula.")
            self._free_path(file)  # or every frame would report it

    def path(self, file: str) -> Path:
        path = self._folder / os.path.relpath(file, self._root)
        kept = (".mp4",) if video.is_video(file) else self._suffixes
        if path.suffix.lower() in kept:
            return path
        # Added, not swapped in, so that a.tif and a.bmp do not end up as one picture.
        name = os.fsencode(path.name + kept[-1])
        if len(name) > _LONGEST_NAME:
            start = name[:200].decode(errors="ignore")
            return path.with_name(f"{start}-{hashlib.sha256(name).hexdigest()[:16]}{kept[-1]}")
        return path.with_name(os.fsdecode(name))

    def _free_path(self, file: str) -> Path:
        path = self.path(file)
        if path.exists() and not _is_ours(path):
            raise InputError(
                f"the picture of {file} would replace {path}, which d2trace did not draw\n"
                "  Give --draw another folder."
            )
        return path

    def save(self, file: str, picture: Image.Image, moment: video.Moment | None = None) -> None:
        if moment is not None and self._filming and self._filming[0] == self.path(file):
            return self._filming[1].add(picture, moment.time)
        self.close()
        path = self._free_path(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        if moment is not None:
            self._filming = path, video.VideoWriter(_partial(path), picture.size, _MARK)
            return self._filming[1].add(picture, moment.time)
        try:
            if path.suffix.lower() in _JPEG:
                picture.save(_partial(path), "JPEG", quality=92, comment=_MARK)
            else:
                text = PngImagePlugin.PngInfo()
                text.add_text("comment", _MARK)
                picture.save(_partial(path), "PNG", pnginfo=text)
            _partial(path).replace(path)
        finally:
            _partial(path).unlink(missing_ok=True)

    def close(self, keep: bool = True) -> None:
        """Ends the video that is being written, if there is one."""
        if self._filming:
            (path, writer), self._filming = self._filming, None
            try:
                writer.close()
                if keep:
                    _partial(path).replace(path)
            finally:
                _partial(path).unlink(missing_ok=True)


def _partial(path: Path) -> Path:
    return path.with_name(f".{os.getpid()}.partial")


def _is_ours(path: Path) -> bool:
    if path.suffix.lower() == ".mp4":
        return video.comment_of(path) == _MARK
    try:
        with Image.open(path, formats=["JPEG", "PNG"]) as picture:
            return picture.info.get("comment") in (_MARK, _MARK.encode())
    except (OSError, Image.DecompressionBombError):
        return False
