"""Silence for one thread: the program around a capture goes on logging and warning."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from d2trace.tracing.patcher import Patcher, unpatched


class _Thread(threading.local):
    depth = 0


_thread = _Thread()


class _OnQuietThreads:
    """Serves as the message pattern of a warnings filter."""

    def match(self, _message: str) -> bool:
        return _thread.depth > 0


class _Stream:
    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return len(text) if _thread.depth else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def quiet() -> Iterator[None]:
    """Drop this thread's warnings, its log records below CRITICAL, and what it writes to stderr."""
    enabled = unpatched(logging.Logger.isEnabledFor)
    ignore: Any = ("ignore", _OnQuietThreads(), Warning, None, 0)
    filters: Any = warnings.filters
    with Patcher() as patcher:
        patcher.patch(
            logging.Logger,
            "isEnabledFor",
            lambda logger, level: level > logging.ERROR and enabled(logger, level),
        )
        filters.insert(0, ignore)
        stream = sys.stderr = _Stream(sys.stderr)
        _thread.depth += 1
        try:
            yield
        finally:
            _thread.depth -= 1
            if ignore in filters:
                filters.remove(ignore)
            if sys.stderr is stream:  # else someone has replaced it since, and theirs stays
                sys.stderr = stream.stream
