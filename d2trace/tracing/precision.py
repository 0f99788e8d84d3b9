"""Keeps torch to the fp32 arithmetic that an export was verified in."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


class _WithoutTf32:
    """The switches belong to the whole process, so they stay off while any thread is inside."""

    def __init__(self) -> None:
        self._lock, self._inside, self._before = threading.Lock(), 0, list[str | bool]()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._before = [getattr(owner, name) for owner, name, _ in _switches()]
                for owner, name, off in _switches():
                    setattr(owner, name, off)
            self._inside += 1

    def __exit__(self, *_failure: object) -> None:
        with self._lock:
            self._inside -= 1
            for (owner, name, _), value in zip(_switches(), [] if self._inside else self._before):
                setattr(owner, name, value)


def _switches() -> list[tuple[object, str, str | bool]]:
    cudnn, products = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # since torch 2.9; reading the older switch may then raise
        return [(owner, "fp32_precision", "ieee") for owner in (cudnn.conv, products)]
    return [(owner, "allow_tf32", False) for owner in (cudnn, products)]


_without_tf32 = _WithoutTf32()


@contextmanager
def full_precision(device: str = "cpu") -> Iterator[None]:
    """Without the caller's autocast, and on CUDA without TF32, which rounds to 10 bits."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(kind := torch.device(device).type, enabled=False))
        if kind == "cuda":
            stack.enter_context(_without_tf32)
        yield
