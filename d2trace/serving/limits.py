"""What a server takes at most. Imports no framework."""

import math
from dataclasses import dataclass

from d2trace.errors import InputError
from d2trace.runtime.images.reading import MAX_PIXELS


@dataclass(frozen=True)
class Limits:
    """`megabytes` and `megapixels` hold for one request, and for all that run at one time.

    `queue` counts the requests that may wait, besides one for each worker. `stop_seconds` is how
    long those that have come in may take after SIGTERM.
    """

    megabytes: float = 64
    megapixels: float = 13  # a phone's photo, which takes half a gigabyte to resize
    queue: int = 32
    upload_seconds: float = 60
    stop_seconds: float = 20

    def __post_init__(self) -> None:
        amounts = self.megabytes, self.upload_seconds, self.stop_seconds
        if not (all(0 < amount < math.inf for amount in amounts) and self.queue >= 0):
            raise InputError("the limits of a server must be over 0; its queue may be 0")
        if not 0 < self.megapixels <= MAX_PIXELS / 1e6:
            raise InputError(f"--max-megapixels must be over 0, and {MAX_PIXELS / 1e6:g} at most")
