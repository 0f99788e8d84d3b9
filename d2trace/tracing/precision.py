"""Keeps torch to the fp32 arithmetic that an export was verified in."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


class _WithoutTf32:
    """The switches belong to the whole process, so they stay off while any thread is inside."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                _switch_off(self._undo)
            self._inside += 1

    def __exit__(self, *_failure: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


def _switch_off(undo: ExitStack) -> None:
    """Since 2.9 torch has a switch for each operator beside the two older ones. Setting an older
    one sets the newer, and reading it raises while they disagree. So both kinds are moved."""
    backends, cudnn = torch.backends, torch.backends.cudnn
    has_newer = hasattr(cudnn, "conv")
    newer = (
        [cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul] if has_newer else []
    )
    for owner in newer:
        undo.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        owner.fp32_precision = "ieee"
    try:
        was_on = cudnn.allow_tf32
    except RuntimeError:  # it disagrees with those that are off
        was_on = True
    undo.callback(setattr, cudnn, "allow_tf32", was_on)
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    for owner in newer:  # the older switch has left them to a setting for all operators
        owner.fp32_precision = "ieee"


_without_tf32 = _WithoutTf32()


@contextmanager
def full_precision(device: str = "cpu") -> Iterator[None]:
    """Without the caller's autocast, and on CUDA without TF32, which rounds to 10 bits."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(kind := torch.device(device).type, enabled=False))
        if kind == "cuda":
            stack.enter_context(_without_tf32)
        yield
