"""`model.xml` with `model.bin`, run by OpenVINO."""

import io
import threading
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.errors import InputError, TraceError
from d2trace.formats import THRESHOLD_NAME, SaveOptions, Session, check_adjustable, require_extra
from d2trace.manifest import Manifest

FILES = ("model.xml", "model.bin")
PASSES = ("early_nms_stop", "functional_form", "onnx_spelling")


def check(precision: str) -> None:
    quantiser = ["nncf"] if precision == "int8" else []
    require_extra("openvino", "openvino", "onnx", "onnxscript", *quantiser)


def save(graph: Any, folder: Path, manifest: Manifest, options: SaveOptions) -> None:
    import openvino

    from d2trace.formats.onnx.export import to_onnx

    exchange = to_onnx(graph, manifest, options)
    try:
        model = openvino.Core().read_model(io.BytesIO(exchange.SerializeToString()))
    except RuntimeError as error:
        raise TraceError(
            f"OpenVINO cannot read this graph: {str(error).strip().splitlines()[-1]}\n"
            "  Use --format onnx."
        ) from error
    if options.calibration is not None:
        from d2trace.formats.openvino.int8 import quantise

        model = quantise(model, options.calibration)
    try:
        openvino.save_model(model, folder / FILES[0], compress_to_fp16=False)
    except RuntimeError as error:  # how it reports a full disk
        raise OSError(f"OpenVINO could not write its files: {error}") from error


def open_session(
    folder: Path,
    manifest: Manifest,
    *,
    device: str,
    threads: int | None,
    score_threshold: float | None,
) -> Session:
    require_extra("openvino", "openvino")
    check_adjustable(manifest, score_threshold)
    import openvino
    from openvino import opset13

    core, target = openvino.Core(), device.upper().replace(":", ".")
    if target != "CPU" and not any(name.startswith(target) for name in core.available_devices):
        raise InputError(
            f"OpenVINO has no device {device}\n  It finds: {', '.join(core.available_devices)}"
        )
    model = core.read_model(folder / FILES[0])
    if score_threshold is not None:
        (stored,) = (n for n in model.get_ops() if n.get_friendly_name() == THRESHOLD_NAME)
        stored.output(0).replace(opset13.constant(np.float32(score_threshold)).output(0))
    # Left to itself OpenVINO picks bf16 or fp16 where it can, for box arithmetic too.
    settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    if threads and target == "CPU":
        settings["INFERENCE_NUM_THREADS"] = threads
    request = core.compile_model(model, target, settings).create_infer_request()
    names, in_use = [spec.name for spec in manifest.outputs], threading.Lock()

    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        with in_use:  # one request already uses every core
            return dict(zip(names, request.infer(inputs).to_tuple()))

    return run
