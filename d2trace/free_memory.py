"""Gives freed memory back to the system."""

import ctypes
import sys

# glibc keeps the holes in its heaps, which grow when no two images need the same sizes.
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_free_memory() -> None:
    if _TRIM is not None:
        _TRIM(ctypes.c_size_t(0))
