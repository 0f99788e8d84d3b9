"""Files that are still being written, and the clearing of those that a killed run left.

Windows refuses to delete a file that is open. Elsewhere a draft's writer holds a lock on it.
"""

import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A name to write to. Unless the file has been moved by the end, it is deleted."""
    with ExitStack() as stack:
        while True:
            draft = folder / f".d2trace-{uuid.uuid4().hex}.partial"
            stack.callback(draft.unlink, missing_ok=True)
            if sys.platform == "win32":
                break
            file = stack.enter_context(draft.open("xb"))
            with suppress(OSError):  # A file system without locks, where nothing is cleared.
                fcntl.flock(file, fcntl.LOCK_EX)
            if draft.exists():  # or another run cleared it just before the lock
                break
        yield draft


def clear_abandoned(folder: Path) -> None:
    for draft in folder.glob(".d2trace-" + "[0-9a-f]" * 32 + ".partial"):
        with suppress(OSError), ExitStack() as stack:
            if sys.platform != "win32":
                fcntl.flock(stack.enter_context(draft.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()
