"""Runs work in forked processes, so that a crash ends only one. Tracing and eager's pooling keep
only one core busy, so several run at a time."""

import gc
import multiprocessing
import signal
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any, TypeVar

import torch

from d2trace.bench.children import end_with_parent
from d2trace.errors import D2TraceError

Result = TypeVar("Result")
MOST_PROCESSES = 4  # each may take some gigabytes


class Crash(D2TraceError):
    """A process ended without an answer."""


def in_processes(
    work: Callable[[Any], Result], items: Sequence[Any], cores: int
) -> list[Result | D2TraceError]:
    """For each item, its result or its error. `work` is not pickled, so it may hold any model."""
    # CUDA does not survive a fork, and other systems fork unsafely.
    if sys.platform != "linux" or torch.cuda.is_initialized():
        return [_attempt(work, item) for item in items]
    outcomes = _forked(work, items, at_once := min(cores, len(items), MOST_PROCESSES))
    for number, outcome in enumerate(outcomes):
        if isinstance(outcome, Crash) and at_once > 1:  # the others may have taken its memory
            (outcomes[number],) = _forked(work, [items[number]], 1)
    return outcomes


def results_of(work: Callable[[Any], Result], items: Sequence[Any], cores: int) -> list[Result]:
    """As `in_processes`, but raises the first error."""
    results = []
    for outcome in in_processes(work, items, cores):
        if isinstance(outcome, D2TraceError):
            raise outcome
        results.append(outcome)
    return results


def _forked(work: Callable[[Any], Any], items: Sequence[Any], at_once: int) -> list[Any]:
    context, waiting = multiprocessing.get_context("fork"), list(enumerate(items))
    outcomes: list[Any] = [None] * len(items)
    running: dict[Any, tuple[int, Any]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                (number, item), (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
                with theirs:
                    (process := context.Process(target=_child, args=(work, item, theirs))).start()
                running[ours] = number, process
            for pipe in wait(list(running)):
                number, process = running[pipe]
                outcomes[number] = _answer(pipe, process)
                del running[pipe]
    finally:
        for pipe, (_, process) in running.items():
            process.kill()
            process.join()
            pipe.close()
    return outcomes


def _answer(pipe: Any, process: Any) -> Any:
    try:
        with pipe:
            answer = pipe.recv()
    except (EOFError, OSError):
        process.join()
        code = process.exitcode
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return Crash(f"its process ended early ({cause}): it ran out of memory, or crashed")
    process.kill()  # it would wait for any thread that a library has left
    process.join()
    if isinstance(answer, KeyboardInterrupt):
        raise answer
    return answer


def _child(work: Callable[[Any], Any], item: Any, pipe: Any) -> None:
    end_with_parent()
    gc.freeze()  # or the collector would copy all of the parent's pages
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        pipe.send(_attempt(work, item))
    except KeyboardInterrupt as interrupt:
        pipe.send(interrupt)


def _attempt(work: Callable[[Any], Result], item: Any) -> Result | D2TraceError:
    try:
        return work(item)
    except Exception as error:  # each runtime has its own classes, and not all can be pickled
        if type(error).__module__ == D2TraceError.__module__ and isinstance(error, D2TraceError):
            return error
        return D2TraceError(f"{type(error).__name__}: {error}".strip())
