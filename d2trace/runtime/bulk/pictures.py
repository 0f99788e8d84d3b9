"""The folder of drawn pictures. It mirrors the input tree, and replaces only its own files."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from d2trace.errors import InputError
from d2trace.runtime.bulk import video
from d2trace.runtime.bulk.drafts import clear_abandoned, draft_in
from d2trace.runtime.bulk.files import common_folder, find_images, folder_of
from d2trace.runtime.bulk.seals import is_sealed, require_replaceable, seal

_JPEG = (".jpg", ".jpeg")
_LONGEST_NAME = 255  # bytes


class PictureFolder:
    """A context manager: a video is finished by the next picture, or by leaving without error."""

    option = "--draw"

    def __init__(self, folder: Path, inputs: Sequence[str], lossless: bool = False) -> None:
        self._suffixes = (".png",) if lossless else (*_JPEG, ".png")
        self._folder, self._root = folder, common_folder(inputs)
        self._filming: tuple[str, video.VideoWriter] | None = None
        self._unfinished = ExitStack()
        self._cleared: set[Path] = set()
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file\n  Give {self.option} a folder.")
        if os.path.realpath(folder) in map(os.path.realpath, [self._root, *map(folder_of, inputs)]):
            raise InputError(
                f"{folder} holds the input images\n  Give {self.option} another folder."
            )
        if lossless and any(map(video.is_video, inputs)):
            raise InputError("a video would blur the numbers in that style\n  Use parula.")
        if folder.exists():
            self._require_own_place(inputs)

    def __enter__(self) -> "PictureFolder":
        return self

    def __exit__(self, *failure: Any) -> None:
        self._unfinished.__exit__(*failure)

    def _require_own_place(self, inputs: Sequence[str]) -> None:
        """Nothing of the user's may be replaced, or be passed over with the earlier pictures."""
        inside = os.path.realpath(self._folder)
        for file in find_images(inputs):
            if not Path(os.path.realpath(folder_of(file))).is_relative_to(inside):
                require_replaceable(self.path(file))
            elif file in inputs or not is_sealed(Path(file)):
                raise InputError(
                    f"{self._folder} is among the inputs, and holds {file}, which is no picture "
                    f"of an earlier run or has been edited\n  Give {self.option} another folder."
                )

    def path(self, file: str) -> Path:
        path = self._folder / os.path.relpath(file, self._root)
        kept = (".mp4",) if video.is_video(file) else self._suffixes
        if path.suffix.lower() in kept:
            return path
        # Added, not swapped in, so that a.tif and a.bmp do not end up as one picture; and added
        # again if a.tif.png is an image too.
        added = kept[-1]
        while os.path.lexists(file + added):
            added += kept[-1]
        name = os.fsencode(path.name + added)
        if len(name) > _LONGEST_NAME:
            start = os.fsdecode(name[:200].decode(errors="ignore").encode())
            return path.with_name(f"{start}-{hashlib.sha256(name).hexdigest()[:16]}{kept[-1]}")
        return path.with_name(os.fsdecode(name))

    def save(self, file: str, picture: Image.Image, moment: video.Moment | None = None) -> None:
        if self._filming and self._filming[0] != file:
            self._filming = None
            self._unfinished.close()
        if moment is None:
            with self._writing(path := self.path(file)) as draft:
                picture.save(draft, "JPEG" if path.suffix.lower() in _JPEG else "PNG", quality=92)
            return
        if self._filming is None:
            draft = self._unfinished.enter_context(self._writing(self.path(file)))
            writer = video.VideoWriter(draft, picture.size, video.length_of(file))
            self._unfinished.callback(writer.close)
            self._filming = file, writer
        self._filming[1].add(picture, moment.time)

    @contextmanager
    def _writing(self, path: Path) -> Iterator[Path]:
        if path.parent not in self._cleared:
            path.parent.mkdir(parents=True, exist_ok=True)
            clear_abandoned(path.parent)
            self._cleared.add(path.parent)
        with draft_in(path.parent) as draft:
            yield draft
            seal(draft, path.suffix)
            require_replaceable(path)
            draft.replace(path)
