"""`model.xml` with `model.bin`, run by OpenVINO."""

import threading
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.errors import InputError, TraceError
from d2trace.formats.base import THRESHOLD_NAME, Draft, Format, LoadOptions, Session, require_extra
from d2trace.formats.onnx import LAST, TO_ONNX
from d2trace.formats.onnx.failed_checks import naming_failed_checks
from d2trace.passes.runner import Pass, for_cpu, lazily
from d2trace.settings import ExportSettings
from d2trace.signature import Signature

_HERE = "d2trace.formats.openvino."
_KERNELS_KEPT = 256


class OpenVino(Format):
    name = "openvino"
    files = ("model.xml", "model.bin")
    extra = "openvino"
    libraries = ("openvino",)
    precisions = ("fp32", "fp16", "int8", "mixed")
    devices = ("cpu", "gpu", "npu", "auto")
    # No row_pooling: OpenVINO's own RoiAlign is fast.
    passes = (
        *TO_ONNX,
        Pass("winograd", "file", lazily(_HERE + "winograd"), for_cpu),
        Pass("pool_channels_last", "file", lazily(_HERE + "pool_channels_last"), for_cpu),
        LAST,
    )

    def needs(self, settings: ExportSettings) -> tuple[str, ...]:
        quantiser = [] if settings.calibrate is None else ["nncf"]
        return "openvino", "onnx", "onnx_ir", "onnxscript", *quantiser

    def save(self, draft: Draft, folder: Path) -> None:
        import openvino

        from d2trace.formats.onnx.export import to_onnx
        from d2trace.formats.onnx.files import temporary_file

        core = openvino.Core()
        core.set_property({"ENABLE_MMAP": False})  # the file is gone before the model is saved
        with temporary_file(to_onnx(draft), folder) as exchange:
            try:
                model = core.read_model(exchange)
            except RuntimeError as error:
                raise TraceError(
                    f"OpenVINO cannot read this graph: {str(error).strip().splitlines()[-1]}\n"
                    "  Use --format onnx."
                ) from error
        if draft.calibration is not None:
            from d2trace.formats.openvino.int8 import quantise

            model = quantise(model, draft.calibration)
        try:
            openvino.save_model(model, folder / self.files[0], compress_to_fp16=False)
        except RuntimeError as error:  # how it reports a full disk
            raise OSError(f"OpenVINO could not write its files: {error}") from error

    def open(self, folder: Path, signature: Signature, options: LoadOptions) -> Session:
        require_extra(self.extra, "openvino")
        device, threads, score_threshold = options.device, options.threads, options.score_threshold
        import openvino
        from openvino import opset13

        core, target = openvino.Core(), device.upper().replace(":", ".")
        if target.startswith(("AUTO", "HETERO", "MULTI")):  # these choose among the others
            target = device.upper()
        elif target != "CPU" and not any(one.startswith(target) for one in core.available_devices):
            raise InputError(
                f"OpenVINO has no device {device}\n  It finds: {', '.join(core.available_devices)}"
            )
        model = core.read_model(folder / self.files[0])
        if score_threshold is not None:
            (stored,) = (n for n in model.get_ops() if n.get_friendly_name() == THRESHOLD_NAME)
            stored.output(0).replace(opset13.constant(np.float32(score_threshold)).output(0))
        # Left to itself OpenVINO picks bf16 or fp16 where it can, for box arithmetic too.
        settings: dict[str, Any] = {
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
        }
        # It keeps kernels for the sizes that it has seen, by default thousands of each kind.
        on_cpu: dict[str, Any] = {"CPU_RUNTIME_CACHE_CAPACITY": _KERNELS_KEPT}
        if threads:  # pinned, two predictors could share a core while others are idle
            on_cpu |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        core.set_property("CPU", on_cpu)

        def new_request() -> Any:
            try:
                return core.compile_model(model, target, settings).create_infer_request()
            except RuntimeError as error:
                raise InputError(
                    f"OpenVINO cannot run this on {device}: {str(error).strip().splitlines()[-1]}\n"
                    "  Use device cpu; or export with --static, which more devices take."
                ) from error

        sound, names, in_use = [new_request()], signature.names(), threading.Lock()

        def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            with in_use, naming_failed_checks():  # one request already uses every core
                # A call that fails leaves wrong sizes in the compiled model, so that is let go.
                request = sound.pop() if sound else new_request()
                # On one thread, `infer` hides any error and gives the results of the call before.
                request.start_async(inputs)
                request.wait()
                sound.append(request)
                return dict(zip(names, request.results.to_tuple()))

        return run
