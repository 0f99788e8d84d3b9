"""Runs a file in OpenVINO."""

import ctypes
import os
import threading
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import openvino
from openvino import opset13

from d2trace.errors import InputError
from d2trace.formats.base import Arrays, LoadOptions
from d2trace.formats.devices import check_npu
from d2trace.formats.onnx.failed_checks import naming_failed_checks
from d2trace.formats.openvino.compiled import kept_in
from d2trace.formats.openvino.pin_precision import is_pinned, unpin
from d2trace.free_memory import release_free_memory
from d2trace.machine import core_limit
from d2trace.signature import THRESHOLD_NAME

_KERNELS_KEPT = 256


class OpenVinoSession:
    """Threads may share it. In a forked process it compiles the model again."""

    def __init__(self, file: Path, names: list[str], options: LoadOptions) -> None:
        self._file, self._names, self._options = file, names, options
        self._settings = {"PERFORMANCE_HINT": "LATENCY"}
        if options.device.upper().startswith("NPU"):  # it refuses the hint f32
            check_npu(names)
        elif not (options.stock and is_pinned(openvino.Core().read_model(file))):
            self._settings["INFERENCE_PRECISION_HINT"] = "f32"
        self._in_use = threading.Lock()
        self._mapped: list[np.ndarray] = []
        self._sizes: list[tuple[int, ...]] = []
        self._request: Any = self._compiled()
        _OPEN.add(self)

    def __call__(self, inputs: Arrays) -> Arrays:
        with self._in_use, naming_failed_checks():  # one request already uses every core
            request = self._request = self._request or self._compiled()
            try:
                # On one thread, `infer` hides any error and gives the results of the call before.
                request.start_async(inputs)
                request.wait()
            except BaseException:
                self._request = None  # it leaves wrong sizes in the compiled model
                raise
            sizes = [array.shape for array in inputs.values()]
            if sizes != self._sizes:  # new kernels have pushed out others
                self._sizes = sizes
                release_free_memory()
            return dict(zip(self._names, request.results.to_tuple()))

    def release_memory(self) -> None:
        with self._in_use:
            if self._request is not None:
                compiled = self._request.get_compiled_model()
                compiled.release_memory()
                self._request = compiled.create_infer_request()  # the old one holds its input

    def leave_to_parent(self) -> None:
        """A fork copies no threads. To use or to free the request would wait for them for ever."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._request))
        self._request, self._in_use = None, threading.Lock()

    @cached_property
    def _model(self) -> Any:
        model = openvino.Core().read_model(self._file)
        if self._options.score_threshold is not None:
            (stored,) = (n for n in model.get_ops() if n.friendly_name == THRESHOLD_NAME)
            threshold = opset13.constant(np.float32(self._options.score_threshold))
            stored.output(0).replace(threshold.output(0))
        if "INFERENCE_PRECISION_HINT" in self._settings:
            unpin(model)
        return model

    def _compiled(self) -> Any:
        core, device = openvino.Core(), self._options.device
        target = device.upper().replace(":", ".")
        if target.startswith(("AUTO", "HETERO", "MULTI")):  # these choose among the others
            target = device.upper()
        elif target != "CPU" and not any(one.startswith(target) for one in core.available_devices):
            raise InputError(
                f"OpenVINO has no device {device}\n  It finds: {', '.join(core.available_devices)}"
            )
        # It keeps kernels for the sizes that it has seen, by default thousands of each kind.
        on_cpu: dict[str, Any] = {"CPU_RUNTIME_CACHE_CAPACITY": _KERNELS_KEPT}
        # Pinned, two threads could share a core while others idle.
        if threads := self._options.threads or core_limit():
            on_cpu |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        core.set_property("CPU", on_cpu)

        def anew() -> Any:
            return core.compile_model(self._model, target, self._settings)

        def restore(content: np.ndarray) -> Any:
            self._mapped.append(content)  # the model reads its weights from there
            tensor = openvino.Tensor(content, shared_memory=True)
            return core.import_model(tensor, target, self._settings)

        try:
            if self._options.scratch is None or target != "CPU":
                return anew().create_infer_request()
            chip = core.get_property("CPU", "FULL_DEVICE_NAME")
            facts = self._options.identity, self._options.score_threshold, self._settings, chip
            return kept_in(self._options.scratch, facts, restore, anew).create_infer_request()
        except RuntimeError as error:
            raise InputError(
                f"OpenVINO cannot run this on {device}: {str(error).strip().splitlines()[-1]}\n"
                "  Use device cpu; or export with --static, which more devices take."
            ) from error


_OPEN: WeakSet[OpenVinoSession] = WeakSet()


def _after_fork() -> None:
    for session in _OPEN:
        session.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
