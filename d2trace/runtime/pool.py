"""Several copies of a predictor, for several images in flight. Threads that each have an image
of their own never wait for each other, as threads that share one image do."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

from d2trace.errors import InputError
from d2trace.free_memory import release_free_memory
from d2trace.machine import usable_cores
from d2trace.runtime.predictor import Predictor

Answer = TypeVar("Answer")
_MOST_BY_DEFAULT = 4  # each holds the weights and the layers' results once more


def release_memory(*predictors: Predictor) -> None:
    """Runtimes keep the memory of their largest call, which makes the next one quicker."""
    for predictor in predictors:
        for one in filter(None, (predictor, predictor._other)):
            if release := getattr(one._session, "release_memory", None):
                release()
    release_free_memory()


class PredictorPool:
    """`threads` are shared out among the `workers`. `options` are those of `load`."""

    def __init__(
        self,
        artifact: str | os.PathLike[str],
        workers: int | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> None:
        if workers is not None and workers < 1:
            raise InputError(f"workers must be 1 or more, not {workers}")
        cores = usable_cores() if threads is None else threads
        if workers is None:
            on_cpu = str(options.get("device", "cpu")) == "cpu"
            workers = max(min(cores, 2), min(cores // 4, _MOST_BY_DEFAULT), 1) if on_cpu else 1
        each = threads if workers == 1 else max(cores // workers, min(cores, 1))
        self.workers = workers
        self._idle: SimpleQueue[Predictor] = SimpleQueue()
        for _ in range(workers):
            self._idle.put(predictor := Predictor(artifact, threads=each, **options))
        self.manifest, self.signature = predictor.manifest, predictor.signature
        self._pool, self._turn = ThreadPoolExecutor(workers), threading.Lock()

    def submit(self, work: Callable[[Predictor], Answer], alone: bool = False) -> "Future[Answer]":
        """No other work runs beside one that is `alone`, and no other's memory is kept."""
        return self._pool.submit(self._lend, work, self.workers if alone else 1)

    def close(self, wait: bool = True) -> None:
        self._pool.shutdown(wait, cancel_futures=True)

    def _lend(self, work: Callable[[Predictor], Answer], count: int) -> Answer:
        with self._turn:  # or two could each hold some, and wait for the rest
            taken = [self._idle.get() for _ in range(count)]
        try:
            if count > 1:
                release_memory(*taken)
            return work(taken[0])
        finally:
            for predictor in taken:
                self._idle.put(predictor)
