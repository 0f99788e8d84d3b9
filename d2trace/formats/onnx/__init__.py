"""`model.onnx`, run by ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.formats import THRESHOLD_NAME, SaveOptions, Session, check_adjustable, require_extra
from d2trace.manifest import Manifest

FILES = ("model.onnx",)
PASSES = ("early_nms_stop", "functional_form", "onnx_spelling")


def check(precision: str) -> None:
    require_extra("onnx", "onnx", "onnxscript", "onnxruntime")


def save(graph: Any, folder: Path, manifest: Manifest, options: SaveOptions) -> None:
    import onnx

    from d2trace.formats.onnx.export import to_onnx

    model = to_onnx(graph, manifest, options)
    if options.calibration is None:
        (folder / FILES[0]).write_bytes(model.SerializeToString())
    else:
        from d2trace.formats.onnx.int8 import quantise

        quantise(model, options.calibration(), folder / FILES[0])
    onnx.checker.check_model(str(folder / FILES[0]))


def open_session(
    folder: Path,
    manifest: Manifest,
    *,
    device: str,
    threads: int | None,
    score_threshold: float | None,
) -> Session:
    require_extra("onnx", "onnxruntime")
    check_adjustable(manifest, score_threshold)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle between calls
    threshold = None
    if score_threshold is not None:
        threshold = onnxruntime.OrtValue.ortvalue_from_numpy(np.array(score_threshold, np.float32))
        options.add_initializer(THRESHOLD_NAME, threshold)
    providers = _providers(device, onnxruntime.get_available_providers())
    session = onnxruntime.InferenceSession(str(folder / FILES[0]), options, providers=providers)
    if device != "cpu" and session.get_providers()[0] == "CPUExecutionProvider":
        raise InputError(f"ONNX Runtime could not start on {device}\n  Check its CUDA libraries.")
    names = [spec.name for spec in manifest.outputs]

    # The session only borrows the threshold's memory, so the function keeps it alive.
    def run(inputs: dict[str, np.ndarray], _threshold: Any = threshold) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(names, inputs)))

    return run


def _providers(device: str, available: list[str]) -> list[Any]:
    kind, _, index = device.partition(":")
    if device == "cpu":
        return ["CPUExecutionProvider"]
    if kind != "cuda" or not (index or "0").isdigit():
        raise InputError(f"unknown device {device!r} for ONNX\n  Use cpu, cuda or cuda:N.")
    if "CUDAExecutionProvider" not in available:
        raise InputError(
            f"cannot use device {device}: this onnxruntime has no CUDA support\n"
            "  Install onnxruntime-gpu in its place, or use device cpu."
        )
    # TF32 rounds to 10 bits, which is not the fp32 that was verified.
    settings = {"device_id": int(index or 0), "use_tf32": 0}
    return [("CUDAExecutionProvider", settings), "CPUExecutionProvider"]
