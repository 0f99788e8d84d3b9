"""Reads log.txt, to which detectron2 adds each time a script starts in the folder."""

import re
from dataclasses import dataclass
from pathlib import Path

LOG_NAME = "log.txt"
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_SAVED = re.compile(r"Saving checkpoint to (?:.*[\\/])?(.+)")
_TABLE = r".*\n\|.*\n\|.*\n((?:\|.*\n)+)"  # after its title, its header and a rule


@dataclass(frozen=True)
class Session:
    """What one start of a script has logged."""

    text: str

    @property
    def checkpoints(self) -> list[str]:
        return _SAVED.findall(self.text)

    @property
    def starts_afresh(self) -> bool:
        return "Starting training from iteration 0\n" in self.text

    @property
    def coco_files(self) -> list[tuple[str, int]]:
        """Those that were read before training began, each with its number of images."""
        before = self.text.partition("Starting training from iteration")[0]
        found = re.findall(r"Loaded (\d+) images in COCO format from (.+)", before)
        return [(file, int(count)) for count, file in dict.fromkeys(found)]

    @property
    def trained_names(self) -> list[str]:
        """Of the training set, with long ones cut short."""
        names = self._names_in(r"Distribution of instances among all \d+ categories")
        return names[:-1] if len(names) > 1 else names  # without the total

    @property
    def tested_names(self) -> list[str]:
        return self._names_in("Per-category bbox AP")

    def _names_in(self, title: str) -> list[str]:
        table = re.search(title + _TABLE, self.text)
        rows = [line.split("|")[1:-1] for line in table[1].splitlines()] if table else []
        if len(set(map(len, rows))) > 1:  # a name has a | in it
            return []
        return [cell.strip() for row in rows for cell in row[::2] if cell.strip()]


def sessions_in(folder: Path) -> list[Session]:
    try:
        text = (folder / LOG_NAME).read_text("utf-8", "replace")
    except OSError:
        return []
    return list(map(Session, _COLOURS.sub("", text).split("Rank of current process: ")))


def sessions_since(folder: Path, checkpoint: str) -> list[Session]:
    """From the last one that saved a checkpoint of this name. Empty if none did."""
    sessions = sessions_in(folder)
    savers = [n for n, session in enumerate(sessions) if checkpoint in session.checkpoints]
    return sessions[savers[-1] :] if savers else []
