"""Runs jobs one after another in processes of their own, while training goes on."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from d2trace.errors import InputError
from d2trace.workflows.processes import Forked

Job = Callable[[], Any]


class Background:
    """One job runs, and one waits in each place. Each is forked, to have the user's classes."""

    def __init__(self) -> None:
        if "fork" not in multiprocessing.get_all_start_methods():
            raise InputError("this system cannot fork\n  Leave out background=True.")
        self._running: tuple[str, Forked] | None = None
        self._waiting: dict[str, tuple[str, Job]] = {}

    def submit(self, place: str, name: str, job: Job) -> str | None:
        """Gives the name of the waiting job that this one displaces, if any."""
        displaced, self._waiting[place] = self._waiting.get(place), (name, job)
        return displaced and displaced[0]

    def advance(self, wait: bool = False) -> Iterator[tuple[str, Exception | None]]:
        """Starts what can start, and yields each job that has ended, with its error."""
        while self._running or self._waiting:
            if self._running:
                name, forked = self._running
                if not forked.pipe.poll(None if wait else 0):
                    return
                self._running = None
                yield name, forked.outcome()
            elif self._waiting:
                name, job = self._waiting.pop(next(iter(self._waiting)))
                try:
                    self._running = name, Forked(partial(_run, job), daemon=True)
                except OSError as error:
                    yield name, error


def _run(job: Job) -> None:
    torch.cuda.is_available = lambda: False  # after a fork; torch.export would save its seed
    with suppress(OSError):  # when memory runs out, Linux ends this process and not the training
        Path("/proc/self/oom_score_adj").write_text("1000")
    job()
