"""Records the results that d2trace wrote, so that it replaces no others, and none that were edited.

The record is a file of its own, as CSV and COCO files have no place for a mark. It holds SHA-256
digests, one on each line.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from d2trace.errors import InputError
from d2trace.publish import sha256

_RECORD = re.compile(rb"([0-9a-f]{64}\r?\n){0,2}")


@dataclass(frozen=True)
class Output:
    """A file to write, and its record."""

    path: Path
    record: Path

    @classmethod
    def at(cls, path: Path) -> "Output":
        return cls(path, path.with_name(f".{path.name}.d2trace"))

    def is_ours(self) -> bool:
        digests = self._digests()
        return bool(digests) and self.path.is_file() and sha256(self.path).encode() in digests

    def require_replaceable(self) -> None:
        was_ours = bool(self._digests())
        if self.path.exists() and not (is_empty(self.path) or self.is_ours()):
            raise refusal(self.path, was_ours)

    def replace_with(self, finished: Path) -> None:
        self.require_replaceable()
        # The record goes first and covers both files, so a kill between the steps disowns neither.
        digests = {sha256(file) for file in (self.path, finished) if file.exists()}
        with open(os.open(self.record, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as record:
            record.write("".join(f"{digest}\n" for digest in sorted(digests)).encode())
            record.truncate()
        finished.replace(self.path)

    def _digests(self) -> list[bytes]:
        if not self.record.exists():
            return []
        with self.record.open("rb") as record:
            if not _RECORD.fullmatch(content := record.read(200)):
                raise refusal(self.record)
        return content.split()


def is_empty(path: Path) -> bool:
    """Such a file, as `mktemp` makes it, has nothing to lose."""
    return path.is_file() and path.stat().st_size == 0


def refusal(path: Path, was_ours: bool = False) -> InputError:
    cause = (
        "it has been edited: d2trace did not write what it holds now"
        if was_ours
        else "d2trace did not write it, or has no record of that"
    )
    return InputError(
        f"{path} would be replaced, and {cause}\n  Move it away, or write to another place."
    )
