"""What a run has done so far, kept on disk for resuming. Holding it open locks other runs out."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from d2trace.errors import InputError
from d2trace.runtime.bulk.authorship import is_empty, refusal

Entry = tuple[list[int], str]  # the classes that were found in an image, and its text
_APPLICATION = int.from_bytes(b"d2tr", "big")
_BLOCK = 1 << 20


class Journal:
    """A database, so that looking up a million finished files takes no memory."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._size, self._digest = 0, hashlib.sha256()

    def recall(self, key: bytes, stamp: str) -> Entry | None:
        query = "SELECT entry FROM done WHERE file = ? AND stamp = ?"
        row = self._database.execute(query, (key, stamp)).fetchone()
        return json.loads(row[0]) if row else None

    def remember(self, key: bytes, stamp: str, entry: Entry) -> None:
        self._database.execute("REPLACE INTO done VALUES (?,?,?)", (key, stamp, json.dumps(entry)))

    def is_blank(self) -> bool:
        return self._database.execute("SELECT 1 FROM done LIMIT 1").fetchone() is None

    def take_for(self, settings: str) -> bool:
        """False if it holds work that was done under other settings."""
        earlier = self._database.execute("SELECT settings FROM run").fetchone()
        if earlier != (settings,) and not self.is_blank():
            return False
        self._database.execute("REPLACE INTO run VALUES (1, ?)", (settings,))
        return True

    def announce(self, piece: bytes) -> None:
        """To be called before `piece` is added to the unfinished results."""
        row = self._size, self._digest.hexdigest(), piece
        self._database.execute("REPLACE INTO written VALUES (1,?,?,?)", row)
        self._size += len(piece)
        self._digest.update(piece)

    def vouches_for(self, partial: Path) -> bool:
        """Whether it holds just what was announced. A kill may have cut the last piece short."""
        row = self._database.execute("SELECT size, digest, piece FROM written").fetchone()
        if row is None or not partial.is_file():
            return False
        (size, expected, piece), digest = row, hashlib.sha256()
        with partial.open("rb") as file:
            while block := file.read(min(_BLOCK, size - file.tell())):
                digest.update(block)
            return digest.hexdigest() == expected and piece.startswith(file.read(len(piece) + 1))


@contextmanager
def open_journal(path: Path, results: Path) -> Iterator[Journal]:
    """It is deleted at the end, unless that is a failure and there is work to resume."""
    if path.exists() and not (path.is_file() and path.stat().st_size != 1):
        raise refusal(path)  # SQLite would take one byte for an empty file.
    is_spent = False
    try:
        with closing(sqlite3.connect(path, isolation_level=None, timeout=0)) as database:
            _prepare(database, path)
            journal = Journal(database)
            try:
                yield journal
            except BaseException:
                is_spent = journal.is_blank()
                raise
            is_spent = True
    except sqlite3.Error as error:
        if "is locked" in str(error):
            raise InputError(
                f"another run is writing {results}\n  Wait until it ends, or choose another name."
            ) from error
        if "not a database" in str(error):
            raise refusal(path) from error
        raise InputError(
            f"cannot keep progress in {path}: {error}\n"
            "  Check free space and permissions, or choose another name for the results."
        ) from error
    finally:
        if is_spent:
            path.unlink(missing_ok=True)


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    database.execute("PRAGMA locking_mode = EXCLUSIVE")
    if is_empty(path):
        database.execute(f"PRAGMA application_id = {_APPLICATION}")
    if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION,):
        raise refusal(path)
    database.executescript(
        """PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -256;
        CREATE TABLE IF NOT EXISTS run (id INTEGER PRIMARY KEY, settings TEXT);
        CREATE TABLE IF NOT EXISTS done (file BLOB PRIMARY KEY, stamp TEXT, entry TEXT);
        CREATE TABLE IF NOT EXISTS written (id INTEGER PRIMARY KEY, size, digest, piece BLOB);"""
    )
