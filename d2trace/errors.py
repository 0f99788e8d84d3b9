"""The errors d2trace raises on purpose. Each names its cause and the next step."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager


class D2TraceError(Exception):
    """Base class. `exit_status` is what the command line returns for it."""

    exit_status = 1


class InputError(D2TraceError):
    """A file, option or value that cannot be used as given."""

    exit_status = 2


class TooLargeError(InputError):
    """An input past a stated limit."""


class TraceError(D2TraceError):
    """The model cannot be turned into a graph that is right for every input."""


class VerificationError(D2TraceError):
    """The export does not find what the original finds."""


@contextmanager
def naming_full_disk(place: object) -> Iterator[None]:
    """A failed write does not say which file it was for."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"cannot write to {place}: {error.strerror}\n  Free some space, or choose another disk."
        ) from error


def tell(*notes: str) -> None:
    """What the user should know, and is no error. By default it goes to stderr."""
    for note in notes:
        logging.getLogger("d2trace").warning("note: %s", note)


def first_line(error: object) -> str:
    """Libraries follow their reason with pages of detail."""
    return str(error).strip().partition("\n")[0]
