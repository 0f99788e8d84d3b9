"""Makes ONNX Runtime let go of the memory that it keeps from its largest call."""

from contextlib import suppress
from typing import Any

import numpy as np


def release_arena(session: Any) -> None:
    """It does so only at the end of a run, so this starts one that stops at once."""
    import onnxruntime

    how = onnxruntime.RunOptions()
    how.terminate, how.log_severity_level = True, 4
    how.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    inputs = {
        one.name: np.zeros(
            [size if isinstance(size, int) else 1 for size in one.shape],
            np.uint8 if one.type == "tensor(uint8)" else np.float32,
        )
        for one in session.get_inputs()
    }
    with suppress(onnxruntime.capi.onnxruntime_pybind11_state.Fail):
        session.run(None, inputs, how)
