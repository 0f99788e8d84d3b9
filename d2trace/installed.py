"""Tells the files of an installed library from the user's own."""

import csv
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


@cache
def is_installed(place: str | Path) -> bool:
    """For a file or a package's folder. `pip install --target` can put a library anywhere."""
    path = Path(place)
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return path.is_absolute() and any(
        path.relative_to(folder).as_posix() in _installed_in(folder) for folder in path.parents
    )


@cache
def _installed_in(folder: Path) -> set[str]:
    """What the installer lists, with its folders. Of an editable install it lists no sources."""
    names: set[str] = set()
    with suppress(OSError, UnicodeError):
        for record in folder.glob("*.dist-info/RECORD"):
            rows = csv.reader(record.read_text("utf-8").splitlines())
            for file in (PurePosixPath(row[0]) for row in rows if row):
                names.update(map(str, (file, *file.parents)))
    return names
