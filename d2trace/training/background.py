"""Runs jobs one after another in processes of their own, while training goes on."""

import gc
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from d2trace.errors import D2TraceError, InputError

Job = Callable[[], Any]
_LONGEST_MESSAGE = 4000  # so that it fits in the pipe, and the child need not wait for a reader


class Background:
    """One job runs and one waits. Each is forked, so that it has the user's classes and patches."""

    def __init__(self) -> None:
        if "fork" not in multiprocessing.get_all_start_methods():
            raise InputError("this system cannot fork\n  Leave out background=True.")
        self._running: tuple[str, Any, Connection] | None = None
        self._waiting: tuple[str, Job] | None = None

    def submit(self, name: str, job: Job) -> str | None:
        """Gives the name of the waiting job that this one displaces, if any."""
        displaced, self._waiting = self._waiting, (name, job)
        return displaced and displaced[0]

    def advance(self, wait: bool = False) -> Iterator[tuple[str, Exception | None]]:
        """Starts what can start, and yields each job that has ended, with its error."""
        while self._running or self._waiting:
            if self._running:
                name, process, messages = self._running
                process.join(None if wait else 0)
                if process.exitcode is None:
                    return
                self._running = None
                yield name, _error_of(process.exitcode, messages)
            elif self._waiting:
                (name, job), self._waiting = self._waiting, None
                try:
                    self._running = name, *_start(job)
                except OSError as error:
                    yield name, error


def _start(job: Job) -> tuple[Any, Connection]:
    messages, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(
        target=_run, args=(job, sender), daemon=True
    )
    process.start()
    sender.close()
    return process, messages


def _run(job: Job, sender: Connection) -> None:
    gc.freeze()  # the parent's garbage may be CUDA tensors
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    torch.cuda.is_available = lambda: False  # nor does CUDA, whose seed torch.export would save
    with suppress(OSError):  # when memory runs out, Linux ends this process and not the training
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        job()
    except Exception as error:
        sender.send(f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE])
        raise SystemExit(1) from error


def _error_of(status: int, messages: Connection) -> Exception | None:
    with messages:
        if status == 0:
            return None
        with suppress(EOFError):
            if messages.poll():
                return D2TraceError(messages.recv())
    return D2TraceError(f"its process ended with status {status}; it may have run out of memory")
