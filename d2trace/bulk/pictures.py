"""The folder of drawn pictures. It mirrors the input tree, and replaces only its own files."""

import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, PngImagePlugin

from d2trace.errors import InputError

_MARK = "drawn by d2trace"
_JPEG = (".jpg", ".jpeg")


class PictureFolder:
    def __init__(self, folder: Path, inputs: Sequence[str], lossless: bool = False) -> None:
        self._suffixes = (".png",) if lossless else (*_JPEG, ".png")
        homes = [os.path.abspath(p if os.path.isdir(p) else os.path.dirname(p)) for p in inputs]
        self._folder, self._root = folder, os.path.commonpath(homes)
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file\n  Give --draw a folder.")
        if os.path.realpath(folder) in map(os.path.realpath, [self._root, *homes]):
            raise InputError(f"{folder} holds the input images\n  Give --draw another folder.")

    def path(self, file: str) -> Path:
        path = self._folder / os.path.relpath(file, self._root)
        # Added, not swapped in, so that a.tif and a.bmp do not end up as one picture.
        return path if path.suffix.lower() in self._suffixes else Path(f"{path}.png")

    def save(self, file: str, picture: Image.Image) -> None:
        path = self.path(file)
        if path.exists() and not _is_ours(path):
            raise InputError(
                f"the picture of {file} would replace {path}, which d2trace did not draw\n"
                "  Give --draw another folder."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{os.getpid()}.partial")
        try:
            if path.suffix.lower() in _JPEG:
                picture.save(partial, "JPEG", quality=92, comment=_MARK)
            else:
                text = PngImagePlugin.PngInfo()
                text.add_text("comment", _MARK)
                picture.save(partial, "PNG", pnginfo=text)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    try:
        with Image.open(path, formats=["JPEG", "PNG"]) as picture:
            return picture.info.get("comment") in (_MARK, _MARK.encode())
    except (OSError, Image.DecompressionBombError):
        return False
