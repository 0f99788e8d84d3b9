"""The results file of a long run: replaced only when complete, and resumable until then."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TextIO

from d2trace.bulk import authorship
from d2trace.bulk.layouts import JsonLines
from d2trace.bulk.stream import Item
from d2trace.errors import InputError, naming_full_disk


class Results:
    """Writes each image's text in a layout. With `progress`, it also remembers it for resuming."""

    def __init__(
        self, stream: TextIO, layout: JsonLines, progress: sqlite3.Connection | None = None
    ) -> None:
        self._stream, self.layout, self._progress = stream, layout, progress
        self.images = 0

    def recall(self, item: Item) -> tuple[list[int], str] | None:
        """The classes and the text that an interrupted run had, unless the file has changed."""
        if self._progress is None:
            return None
        query = "SELECT text FROM done WHERE file = ? AND stamp = ?"
        row = self._progress.execute(query, (_key(item), _stamp(item.file))).fetchone()
        return json.loads(row[0]) if row else None

    def remember(self, item: Item, classes: list[int], text: str) -> None:
        if self._progress is not None:
            row = _key(item), _stamp(item.file), json.dumps([classes, text])
            self._progress.execute("REPLACE INTO done VALUES (?,?,?)", row)

    def write(self, text: str) -> None:
        self.images += 1
        self._emit(text)

    def write_failure(self, line: str) -> None:
        if self.layout.holds_failures:
            self._emit(line)

    def _emit(self, text: str) -> None:
        self._stream.write(self.layout.place(text))
        self._stream.flush()


@contextmanager
def results_file(path: Path, layout: JsonLines, settings: str) -> Iterator[Results]:
    """`settings` is all that the results depend on besides the images. A run resumes another only
    if they are equal."""
    path = Path(os.path.realpath(path))
    authorship.require_results(path, layout.wrote)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, journal = (path.with_name(path.name + end) for end in (".partial", ".progress"))
    try:
        authorship.require_unfinished_run(partial, journal, layout.wrote)
        # A database, so that looking up a million finished files takes no memory.
        with closing(sqlite3.connect(journal, isolation_level=None, timeout=0)) as progress:
            _prepare(progress, settings, journal)
            with (
                naming_full_disk(path),
                partial.open("w", encoding="utf-8", newline="\n") as stream,
            ):
                stream.write(layout.start)
                results = Results(stream, layout, progress)
                yield results
                stream.write(layout.end())
                stream.flush()
                os.fsync(stream.fileno())
            if results.images or not path.exists():
                authorship.require_results(path, layout.wrote)  # The run may have taken hours.
                partial.replace(path)
            else:  # Every image failed: earlier results are worth more than these.
                partial.unlink()
    except sqlite3.Error as error:
        raise InputError(
            f"cannot keep progress in {journal}: {error}\n"
            "  Check free space and permissions, and that no other run is writing it. "
            "Delete it to start over."
        ) from error
    journal.unlink()


def _prepare(progress: sqlite3.Connection, settings: str, journal: Path) -> None:
    progress.executescript(
        """PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
        PRAGMA cache_size = -256;
        CREATE TABLE IF NOT EXISTS run (id INTEGER PRIMARY KEY, settings TEXT);
        CREATE TABLE IF NOT EXISTS done (file BLOB PRIMARY KEY, stamp TEXT, text TEXT);"""
    )
    started = progress.execute("SELECT 1 FROM done LIMIT 1").fetchone()
    if started and progress.execute("SELECT settings FROM run").fetchone() != (settings,):
        raise InputError(
            f"{journal} holds an unfinished run with another model or other options\n"
            "  Repeat that command to finish it, or delete the file to start over."
        )
    progress.execute("REPLACE INTO run VALUES (1, ?)", (settings,))


def _key(item: Item) -> bytes:
    return os.fsencode(item.file) + (b"\0%d" % item.moment.frame if item.moment else b"")


def _stamp(file: str) -> str:
    try:
        status = os.stat(file)
    except OSError:
        return "missing"
    return f"{ascii(os.path.abspath(file))} {status.st_size} {status.st_mtime_ns}"
