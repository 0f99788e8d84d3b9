"""What people see on the console: notes and sizes, without libraries' false alarms."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def notes_on_stderr() -> Iterator[None]:
    """Once each, whatever the user's imported code has done to logging."""
    logger, handler = logging.getLogger("d2trace"), logging.StreamHandler(sys.stderr)
    propagates, logger.propagate = logger.propagate, False
    told: set[str] = set()

    def is_new(note: logging.LogRecord) -> bool:
        before = len(told)
        told.add(note.getMessage())
        return len(told) > before

    handler.addFilter(is_new)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagates


def write_any_text() -> None:
    """Class names and paths may have letters that the locale's encoding lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def hide_false_alarms() -> None:
    warnings.filterwarnings("ignore", "torch.meshgrid")  # detectron2 v0.6 omits an argument
    # Some builds of iopath log a traceback on first use, for a telemetry package that they lack.
    iopath = logging.getLogger("iopath.common.file_io")
    iopath.addFilter(lambda record: "telemetry" not in record.getMessage())


def size_in_words(size: float) -> str:
    return f"{size / 1e6:.1f} MB"
