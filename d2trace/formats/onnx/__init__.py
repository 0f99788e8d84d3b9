"""`model.onnx`, run by ONNX Runtime."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.formats.base import THRESHOLD_NAME, Draft, Format, LoadOptions, Session, require_extra
from d2trace.formats.onnx.arena import release_arena
from d2trace.formats.onnx.failed_checks import naming_failed_checks
from d2trace.formats.onnx.providers import CPU, PROVIDERS, check_in_use, providers_for
from d2trace.passes.runner import Pass, for_cpu, lazily
from d2trace.settings import ExportSettings
from d2trace.signature import Signature

_HERE = "d2trace.formats.onnx."
# What any graph needs on its way to ONNX. A graph's branches are still inline in the first half.
SPELL = (
    Pass("early_nms_stop", "graph", lazily(_HERE + "early_nms_stop")),
    Pass("functional_form", "graph", lazily(_HERE + "functional_form"), optional=False),
    Pass("exact_sigmoids", "graph", lazily(_HERE + "exact_sigmoids"), optional=False),
    Pass("level_plateaus", "graph", lazily(_HERE + "level_plateaus"), optional=False),
    Pass("onnx_spelling", "graph", lazily(_HERE + "spelling"), optional=False),
)
TRANSLATE = (
    Pass("keep_checks", "graph", lazily(_HERE + "keep_checks"), optional=False),
    Pass("whole_axes", "file", lazily(_HERE + "whole_axes"), optional=False),
    Pass("write_checks", "file", lazily(_HERE + "write_checks"), optional=False),
    Pass("quantize_linear", "file", lazily(_HERE + "quantize_linear"), optional=False),
    Pass(
        "accelerator_types",
        "file",
        lazily(_HERE + "accelerator_types"),
        when=lambda settings: settings.for_accelerators,
    ),
)
LAST = Pass("loop_over_images", "file", lazily(_HERE + "loop_over_images"), optional=False)


class Onnx(Format):
    name = "onnx"
    files = ("model.onnx",)
    extra = "onnx"
    triton_backend = "onnxruntime"
    libraries = ("onnx", "onnxruntime")
    precisions = ("fp32", "fp16", "int8", "mixed")
    devices = ("cpu", *PROVIDERS)
    widens_fp16 = True
    passes = (
        *SPELL,
        *TRANSLATE,
        Pass("winograd", "file", lazily(_HERE + "winograd"), for_cpu),
        Pass("row_pooling", "file", lazily(_HERE + "row_pooling"), for_cpu),
        Pass(
            "nms_by_rank",
            "file",
            lazily(_HERE + "nms_by_rank"),
            when=lambda settings: not settings.for_accelerators,
        ),
        Pass(
            "clip_integers",
            "file",
            lazily(_HERE + "clip_integers"),
            when=lambda settings: settings.target == "cpu",
        ),
        LAST,
    )

    def needs(self, settings: ExportSettings) -> tuple[str, ...]:
        return "onnx", "onnx_ir", "onnxscript", "onnxruntime"

    def engine(self, device: str) -> str:
        return CPU if device == "cpu" else PROVIDERS[device.partition(":")[0]][0]

    def save(self, draft: Draft, folder: Path) -> None:
        import onnx

        from d2trace.formats.onnx.export import to_onnx
        from d2trace.formats.onnx.files import write_file
        from d2trace.formats.onnx.inner_reads import shield_inner_reads

        model, file = to_onnx(draft), folder / self.files[0]
        if draft.calibration is None:
            shield_inner_reads(model)  # it may come from QAT
            write_file(model, file)
        else:
            from d2trace.formats.onnx.int8 import quantise

            quantise(model, draft.calibration(), file, draft.settings.for_accelerators)
        onnx.checker.check_model(str(file))

    def write_true_fp16(self, folder: Path, copy: Path) -> None:
        require_extra(self.extra, "onnx", "onnx_ir")
        from d2trace.formats.onnx.true_fp16 import write_copy

        write_copy(folder / self.files[0], copy / self.files[0])

    def open(self, folder: Path, signature: Signature, options: LoadOptions) -> Session:
        require_extra(self.extra, "onnxruntime")
        device, threads, score_threshold = options.device, options.threads, options.score_threshold
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads or 0
        settings.log_severity_level = 3
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # idle between calls
        threshold = None
        if score_threshold is not None:
            threshold = onnxruntime.OrtValue.ortvalue_from_numpy(
                np.array(score_threshold, np.float32)
            )
            settings.add_initializer(THRESHOLD_NAME, threshold)
        providers = providers_for(device, onnxruntime.get_available_providers())
        if device != "cpu":
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        settings.enable_mem_pattern = False  # it would keep a plan for every image size
        try:
            session = onnxruntime.InferenceSession(
                str(folder / self.files[0]), settings, providers=providers, enable_fallback=0
            )
        except Exception as error:  # its own classes share no base
            raise InputError(
                f"ONNX Runtime cannot open {folder} on {device}: {str(error).strip()}\n"
                "  Check the device and its libraries, or upgrade onnxruntime."
            ) from error
        if device != "cpu":
            check_in_use(session, device, providers[0][0])
        names, quietly = signature.names(), onnxruntime.RunOptions()
        quietly.log_severity_level = 4  # an error is raised, and need not be printed too

        # The session only borrows the threshold's memory, so the function keeps it alive.
        def run(
            inputs: dict[str, np.ndarray], _threshold: Any = threshold
        ) -> dict[str, np.ndarray]:
            with naming_failed_checks():
                return dict(zip(names, session.run(names, inputs, quietly)))

        run.release_memory = partial(release_arena, session)  # type: ignore[attr-defined]
        return run
