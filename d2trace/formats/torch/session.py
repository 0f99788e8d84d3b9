"""What the two torch formats share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.formats.base import THRESHOLD_NAME, LoadOptions, Session
from d2trace.signature import Signature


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
        if changed := threads not in (None, before):
            torch.set_num_threads(threads)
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
