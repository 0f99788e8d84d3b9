"""Shares work among forked processes. Tracing and eager's pooling keep only one core busy."""

import gc
import multiprocessing
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any, TypeVar

import torch

from d2trace.errors import D2TraceError

Result = TypeVar("Result")
_MOST_PROCESSES = 4  # each may take some gigabytes
_work: Callable[[Any], Any]


def in_processes(work: Callable[[Any], Result], items: Sequence[Any], cores: int) -> list[Result]:
    """`work` is inherited and not pickled, so it may hold any model."""
    # OpenVINO's and CUDA's threads do not survive a fork, and other systems fork unsafely.
    can_fork = sys.platform == "linux" and "openvino" not in sys.modules
    if min(cores, len(items)) < 2 or not can_fork or torch.cuda.is_initialized():
        return [work(item) for item in items]
    count, context = min(cores, _MOST_PROCESSES), multiprocessing.get_context("fork")
    try:
        with ProcessPoolExecutor(count, context, _start, (work,)) as pool:
            return list(pool.map(_do, items))
    except BrokenProcessPool as error:
        raise D2TraceError(
            "a process of the search ended early; it ran out of memory, or a runtime crashed\n"
            "  Repeat the command with fewer --threads, or with --format and --precision to leave "
            "out the last export named above."
        ) from error


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # or the collector would copy all of the parent's pages
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork either
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports it


def _do(item: Any) -> Any:
    return _work(item)
