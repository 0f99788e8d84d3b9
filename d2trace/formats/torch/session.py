"""What the torch formats share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.formats.base import Format, LoadOptions, Session, require_extra
from d2trace.formats.passes import (
    CHANNELS_LAST,
    FOLLOW_INPUT_DEVICE,
    LOOP_OVER_IMAGES,
    TIES_BY_INDEX,
)
from d2trace.formats.passes.runner import Pass
from d2trace.machine import within_limit
from d2trace.signature import THRESHOLD_NAME, Signature


class TorchFormat(Format):
    extra = "torch"
    libraries = ("torch", "torchvision")
    precisions: Sequence[str] = ("fp32", "fp16", "bf16")
    passes: Sequence[Pass] = (CHANNELS_LAST, TIES_BY_INDEX, FOLLOW_INPUT_DEVICE, LOOP_OVER_IMAGES)

    def require(self) -> None:
        require_extra(self.extra, *self.libraries)
        import torchvision  # noqa: F401 (registers NMS and ROI operators)


def session_for(
    module: Any,
    options: LoadOptions,
    signature: Signature | None = None,
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Session:
    """Without a `signature`, inputs are passed in the order that they are given."""
    import torch

    from d2trace.tracing.precision import full_precision

    device, threads, score_threshold = options.device, options.threads, options.score_threshold
    try:
        module.to(device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use device {device}: {error}\n  Use device cpu.") from error
    if score_threshold is not None:
        setattr(module, THRESHOLD_NAME, torch.tensor(float(score_threshold), device=device))

    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        # torch's thread count is not the module's own, so it is put back after the call.
        before = torch.get_num_threads()
        if changed := (wanted := threads or within_limit(before)) != before:
            torch.set_num_threads(wanted)
        try:
            with torch.no_grad(), full_precision(device), scope():
                names = [spec.name for spec in signature.inputs] if signature else inputs
                arrays = (np.require(inputs[name], None, ["C", "W"]) for name in names)
                outputs = module(*(torch.from_numpy(array).to(device) for array in arrays))
        finally:
            if changed:
                torch.set_num_threads(before)
        return {name: value.cpu().numpy() for name, value in outputs.items()}

    return run
