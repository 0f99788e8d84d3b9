"""Times contenders in turns, each in its own process, so that its memory is its own."""

import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.workflows.bench.runners import SETTLE_SECONDS
from d2trace.workflows.processes import end_with_parent

# Picklable. Given a thread count it loads a model, and returns a function that goes from a decoded
# image to final boxes and masks, and gives the number of detections.
Contender = Callable[[int], Callable[[np.ndarray], int]]


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    load_seconds: float = 0.0
    first_seconds: float = 0.0
    peak_bytes: int = 0
    detections: int = 0
    error: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def race(
    contenders: dict[str, Contender],
    image: np.ndarray,
    threads: int,
    rounds: int,
    progress: Callable[[str], None],
    here: dict[str, Callable[[np.ndarray], int]] | None = None,
    too_slow: float = math.inf,
) -> dict[str, Result]:
    """Those `here` are loaded already, and take their turns in this process.

    One that takes `too_slow` times as long as the best sits out the rounds after the second.
    """
    context = multiprocessing.get_context("spawn")
    results = {name: Result() for name in contenders}
    pipes: dict[str, Any] = {}
    workers = []

    def ask(name: str) -> Any:
        try:
            with suppress(OSError):  # one that failed to load has left, but its reason waits
                pipes[name].send(image)
            answer = pipes[name].recv()
        except (EOFError, OSError):
            answer = "its process died"
        if isinstance(answer, str):
            results[name].error = answer
            del pipes[name]
        return answer

    try:
        for name, contender in contenders.items():
            progress(f"loading {name}")
            pipes[name], theirs = context.Pipe()
            started = time.perf_counter()
            with _thread_limit(threads):
                workers.append(context.Process(target=_serve, args=(contender, threads, theirs)))
                workers[-1].start()
            theirs.close()
            if not isinstance(answer := ask(name), str):
                results[name].first_seconds = time.perf_counter() - started
                results[name].load_seconds = results[name].first_seconds - answer[0]
                ask(name)  # some runtimes only settle on their second run
        for number in range(rounds):
            progress(f"round {number + 1} of {rounds}")
            best = {name: min(one.seconds) for name, one in results.items() if one.seconds[1:]}
            out = [name for name in best if best[name] > too_slow * min(best.values())]
            for name in [name for name in pipes if name not in out]:
                time.sleep(SETTLE_SECONDS)
                if not isinstance(answer := ask(name), str):
                    seconds, results[name].detections, results[name].peak_bytes = answer
                    results[name].seconds.append(seconds)
            for name, detect in [one for one in (here or {}).items() if one[0] not in out]:
                time.sleep(SETTLE_SECONDS)
                started = time.perf_counter()
                detect(image)
                results.setdefault(name, Result()).seconds.append(time.perf_counter() - started)
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    return results


def table(results: dict[str, Result]) -> str:
    """Markdown. The first contender is the baseline."""
    base = next(iter(results.values()))
    lines = [
        "| route | median, ms (min to max) | speed | peak MB | load, s | first result, s | found |",
        "|---|---|---|---|---|---|---|",
    ]
    for name, result in results.items():
        name = " ".join(name.replace("|", "\\|").split())
        if result.error:
            lines.append(f"| {name} | did not run: {result.error} | | | | | |")
            continue
        low, high = min(result.seconds) * 1e3, max(result.seconds) * 1e3
        speed = "" if base.error else f"{base.median / result.median:.2f}x"
        lines.append(
            f"| {name} | {result.median * 1e3:.0f} ({low:.0f} to {high:.0f}) | {speed} "
            f"| {result.peak_bytes / 1e6:.0f} | {result.load_seconds:.1f} "
            f"| {result.first_seconds:.1f} | {result.detections} |"
        )
    return "\n".join(lines)


@contextmanager
def _thread_limit(threads: int) -> Iterator[None]:
    """A new process reads this before it imports NumPy, which has threads of its own."""
    before = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = str(threads)
    try:
        yield
    finally:
        del os.environ["OMP_NUM_THREADS"]
        if before is not None:
            os.environ["OMP_NUM_THREADS"] = before


def _serve(contender: Contender, threads: int, pipe: Any) -> None:
    end_with_parent()
    try:
        detect = contender(threads)
        while True:
            image = pipe.recv()
            started = time.perf_counter()
            count = detect(image)
            pipe.send((time.perf_counter() - started, count, _peak_bytes()))
    except Exception as error:  # reported in the table, so that the others still run
        pipe.send(f"{type(error).__name__}: {' '.join(str(error).split())[:120]}")


def _peak_bytes() -> int:
    if sys.platform == "linux":  # getrusage would include the peak of the parent process
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
