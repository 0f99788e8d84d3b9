"""Runs work in forked processes, so that a crash ends only one. Tracing and eager's pooling keep
only one core busy, so several run at a time."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import wait
from typing import Any, TypeVar

from d2trace.errors import D2TraceError
from d2trace.free_memory import keep_free_memory

Result = TypeVar("Result")
MOST_PROCESSES = 4  # each may take some gigabytes


class Crash(D2TraceError):
    """A process ended without an answer."""


def in_processes(
    work: Callable[[Any], Result], items: Sequence[Any], cores: int
) -> list[Result | D2TraceError]:
    """For each item, its result or its error. `work` is not pickled, so it may hold any model."""
    import torch  # `bench --no-eager` needs none

    jobs = [partial(work, item) for item in items]
    # CUDA does not survive a fork, and other systems fork unsafely.
    if sys.platform != "linux" or torch.cuda.is_initialized():
        return [*map(_attempt, jobs)]
    outcomes = _forked(jobs, at_once := min(cores, len(items), MOST_PROCESSES))
    for number, outcome in enumerate(outcomes):
        if isinstance(outcome, Crash) and at_once > 1:  # the others may have taken its memory
            (outcomes[number],) = _forked([jobs[number]], 1)
    return outcomes


def results_of(work: Callable[[Any], Any], items: Sequence[Any], cores: int) -> list[Any]:
    """As `in_processes`, but raises the first error."""
    for outcome in (outcomes := in_processes(work, items, cores)):
        if isinstance(outcome, D2TraceError):
            raise outcome
    return outcomes


class Forked:
    """`job` runs in a process of its own. `pipe` can be read once it has ended."""

    def __init__(self, job: Callable[[], Any], daemon: bool = False) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe(duplex=False)
        with theirs:
            self._process = context.Process(target=_child, args=(job, theirs), daemon=daemon)
            self._process.start()

    def outcome(self) -> Any:
        """Waits for its result or its error."""
        try:
            answer = self.pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            answer = Crash(f"its process ended early ({cause}): it ran out of memory, or crashed")
        self.end()  # it would wait for any thread that a library has left
        if isinstance(answer, KeyboardInterrupt):
            raise answer
        return answer

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _forked(jobs: Sequence[Callable[[], Any]], at_once: int) -> list[Any]:
    waiting, outcomes, running = list(enumerate(jobs)), {}, dict[int, Forked]()
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                number, job = waiting.pop(0)
                running[number] = Forked(partial(_keeping_memory, job))
            ended = wait([one.pipe for one in running.values()])
            for number in [number for number, one in running.items() if one.pipe in ended]:
                outcomes[number] = running.pop(number).outcome()
    finally:
        for one in running.values():
            one.end()
    return [outcomes[number] for number in range(len(jobs))]


def _keeping_memory(job: Callable[[], Result]) -> Result:
    keep_free_memory()
    return job()


def _child(job: Callable[[], Any], pipe: Any) -> None:
    end_with_parent()
    gc.freeze()  # or the collector would copy the parent's pages, and free its CUDA tensors
    sys.modules["torch"].set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        pipe.send(_attempt(job))
    except KeyboardInterrupt as interrupt:
        pipe.send(interrupt)


def _attempt(job: Callable[[], Result]) -> Result | D2TraceError:
    try:
        return job()
    except Exception as error:  # each runtime has its own classes, and not all can be pickled
        if type(error).__module__ == D2TraceError.__module__ and isinstance(error, D2TraceError):
            return error
        return D2TraceError(f"{type(error).__name__}: {error}".strip())


def end_with_parent() -> None:
    """Call it first in a process of `multiprocessing`. It holds even if the parent is killed."""

    def watch() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports it
    threading.Thread(target=watch, daemon=True).start()
