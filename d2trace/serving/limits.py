"""What a server takes at most. Imports no framework."""

from dataclasses import dataclass

from d2trace.errors import InputError
from d2trace.runtime.images import MAX_PIXELS


@dataclass(frozen=True)
class Limits:
    """`queue` counts the requests that may wait, besides one for each worker."""

    megabytes: float = 64
    megapixels: float = 40
    queue: int = 32
    upload_seconds: float = 60

    def __post_init__(self) -> None:
        if not (self.megabytes > 0 and self.upload_seconds > 0 and self.queue >= 0):
            raise InputError("the limits of a server must be over 0; its queue may be 0")
        if not 0 < self.megapixels <= MAX_PIXELS / 1e6:
            raise InputError(f"--max-megapixels must be over 0, and {MAX_PIXELS / 1e6:g} at most")
