"""Progress lines on the console."""

import sys
import time


class Progress:
    """Prints each stage to stderr, with the time since the start."""

    def __init__(self) -> None:
        self._started = time.monotonic()

    def __call__(self, stage: str) -> None:
        print(f"[{time.monotonic() - self._started:4.0f} s] {stage}", file=sys.stderr, flush=True)
