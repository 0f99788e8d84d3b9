"""State to which the sides of a branch gave no joint value. That is harmless until it is read."""

from collections.abc import Callable
from typing import Any


class Unread:
    """Stands in its place. `on_read` has the trace start over, if there is a better way."""

    def __init__(self, on_read: Callable[[], None]) -> None:
        self._on_read = on_read

    def _read(self, *_args: Any, **_options: Any) -> Any:
        self._on_read()
        raise RuntimeError("the sides of a branch left different kinds of value here")

    __bool__ = __eq__ = __ne__ = __len__ = __iter__ = __getitem__ = __call__ = _read
    __str__ = __format__ = __hash__ = _read

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "d2trace_")):
            raise AttributeError(name)
        return self._read()


def notice_reads(*values: Any) -> None:
    """For `is` and `isinstance`, which ask an object nothing."""
    for value in values:
        if type(value) is Unread:
            value._read()
