"""Gives freed memory back to the system, or keeps it."""

import ctypes
import sys

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def release_free_memory() -> None:
    """glibc keeps the holes in its heaps, which grow when no two images need the same sizes."""
    if _LIBC is not None and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(ctypes.c_size_t(0))


def keep_free_memory() -> None:
    """For a short-lived process of our own. Fresh pages for each large tensor take a fifth of
    eager's time."""
    if _LIBC is not None and hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2**30)
