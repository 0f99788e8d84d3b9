"""The results file of a long run: replaced only when complete, and resumable until then."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from d2trace.errors import InputError, naming_full_disk
from d2trace.runtime.bulk.authorship import Output, is_empty, refusal
from d2trace.runtime.bulk.journal import Entry, Journal, open_journal
from d2trace.runtime.bulk.layouts import JsonLines
from d2trace.runtime.bulk.stream import Item


class Results:
    """Writes each image's text in a layout. With a journal, it also remembers it for resuming."""

    def __init__(
        self, emit: Callable[[str], None], layout: JsonLines, journal: Journal | None = None
    ) -> None:
        self._emit, self.layout, self._journal = emit, layout, journal
        self.images = 0

    @classmethod
    def on(cls, stream: TextIO) -> "Results":
        return cls(lambda text: print(text, end="", file=stream, flush=True), JsonLines())

    def recall(self, item: Item, stamp: str) -> Entry | None:
        """What an interrupted run had, if it was under the same stamp."""
        return self._journal.recall(_key(item), stamp) if self._journal else None

    def remember(self, item: Item, stamp: str, entry: Entry) -> None:
        if self._journal:
            self._journal.remember(_key(item), stamp, entry)

    def write(self, text: str, file: str) -> None:
        self.images += 1
        self._emit(self.layout.place(text, file))

    def write_failure(self, line: str, file: str) -> None:
        if self.layout.holds_failures:
            self._emit(self.layout.place(line, file))


@contextmanager
def results_file(path: Path, layout: JsonLines, settings: str) -> Iterator[Results]:
    """`settings` is all that the results depend on besides the images. A run resumes another only
    if they are equal."""
    path = Path(os.path.realpath(path))
    (output := Output.at(path)).require_replaceable()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, progress = (path.with_name(path.name + end) for end in (".partial", ".progress"))
    with open_journal(progress, path) as journal:
        if not journal.take_for(settings):
            raise InputError(
                f"{progress} holds an unfinished run with another model, options or d2trace\n"
                f"  Repeat that command to finish it. To start over, delete it and {partial.name}."
            )
        if partial.exists() and not (is_empty(partial) or journal.vouches_for(partial)):
            raise refusal(partial)
        try:
            with naming_full_disk(path), partial.open("wb") as stream:

                def emit(text: str) -> None:
                    journal.announce(piece := text.encode())
                    stream.write(piece)
                    stream.flush()

                emit(layout.start)
                yield (results := Results(emit, layout, journal))
                emit(layout.end())
                os.fsync(stream.fileno())
        except BaseException:
            if journal.is_blank() and journal.vouches_for(partial):  # There is nothing to resume.
                partial.unlink()
            raise
        if not journal.vouches_for(partial):
            raise InputError(
                f"{partial} was changed by something else during the run\n"
                "  Move it away if it is still there, and repeat the command."
            )
        if results.images or not path.exists():
            output.replace_with(partial)
        else:  # Every image failed: earlier results are worth more than these.
            partial.unlink()


def _key(item: Item) -> bytes:
    return os.fsencode(item.file) + (b"\0%d" % item.moment.frame if item.moment else b"")
