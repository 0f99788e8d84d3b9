"""`model.onnx`, run by ONNX Runtime."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.formats.base import Draft, Format, LoadOptions, Session, require_extra
from d2trace.formats.devices import Device
from d2trace.formats.onnx.arena import release_arena
from d2trace.formats.onnx.failed_checks import naming_failed_checks
from d2trace.formats.onnx.providers import CPU, PROVIDERS, check_in_use, started_providers
from d2trace.formats.onnx.threshold import with_threshold
from d2trace.formats.passes import LESS_COPYING
from d2trace.formats.passes.runner import for_cpu, passes_in
from d2trace.machine import core_limit
from d2trace.settings import ExportSettings
from d2trace.signature import THRESHOLD_NAME, Signature

_pass = passes_in(__name__)
# What any graph needs on its way to ONNX. A graph's branches are still inline in the first half.
SPELL = (
    *LESS_COPYING,
    _pass("early_nms_stop", "graph"),
    _pass("functional_form", "graph", optional=False),
    _pass("exact_sigmoids", "graph", optional=False),
    _pass("level_plateaus", "graph", optional=False),
    _pass("onnx_spelling", "graph", optional=False),
)
TRANSLATE = (
    _pass("keep_checks", "graph", optional=False),
    _pass("whole_axes", "file", optional=False),
    _pass("write_checks", "file", optional=False),
    _pass("quantize_linear", "file", optional=False),
    _pass("accelerator_types", "file", lambda settings: settings.for_accelerators),
)
LAST = _pass("loop_over_images", "file", optional=False)
_FOLDER_OF_WEIGHTS = "session.model_external_initializers_file_folder_path"


class Onnx(Format):
    name = "onnx"
    files = ("model.onnx",)
    extra = "onnx"
    triton_backend = "onnxruntime"
    libraries = ("onnx", "onnxruntime")
    precisions = ("fp32", "fp16", "int8", "mixed")
    widens_16_bits = True
    passes = (
        *SPELL,
        *TRANSLATE,
        _pass("winograd", "file", for_cpu),
        _pass("row_pooling", "file", for_cpu),
        _pass("nms_by_rank", "file", lambda settings: not settings.for_accelerators),
        _pass("skip_padding", "file", lambda settings: bool(settings.static), optional=False),
        _pass("clip_integers", "file", lambda settings: settings.target == "cpu"),
        LAST,
    )

    def needs(self, settings: ExportSettings) -> tuple[str, ...]:
        return "onnx", "onnx_ir", "onnxscript", "onnxruntime"

    def engine(self, device: str) -> str:
        return CPU if device == "cpu" else PROVIDERS[Device.of(device).kind][0]

    def save(self, draft: Draft, folder: Path) -> None:
        import onnx

        from d2trace.formats.onnx.export import to_onnx
        from d2trace.formats.onnx.files import write_file
        from d2trace.formats.onnx.inner_reads import shield_inner_reads

        model, file = to_onnx(draft, draft.settings.for_accelerators), folder / self.files[0]
        if draft.calibration is None:
            shield_inner_reads(model)  # it may come from QAT
            write_file(model, file)
        else:
            from d2trace.formats.onnx.int8 import quantise

            quantise(model, draft.calibration(), file, draft.settings.for_accelerators)
        onnx.checker.check_model(str(file))

    def write_rounding_copy(self, folder: Path, copy: Path) -> None:
        require_extra(self.extra, "onnx", "onnx_ir")
        from d2trace.formats.onnx.rounding_copy import write_copy

        write_copy(folder / self.files[0], copy / self.files[0])

    def open(self, folder: Path, signature: Signature, options: LoadOptions) -> Session:
        require_extra(self.extra, "onnxruntime")
        device, threads, score_threshold = options.device, options.threads, options.score_threshold
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads or core_limit() or 0
        settings.log_severity_level = 3
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # idle between calls
        file, threshold = folder / self.files[0], None
        model: str | bytes = str(file)
        providers = started_providers(options, signature.names())
        if score_threshold is not None and device != "cpu":
            model = with_threshold(file.read_bytes(), score_threshold)
            settings.add_session_config_entry(_FOLDER_OF_WEIGHTS, str(folder))
        elif score_threshold is not None:
            threshold = onnxruntime.OrtValue.ortvalue_from_numpy(
                np.array(score_threshold, np.float32)
            )
            settings.add_initializer(THRESHOLD_NAME, threshold)
        if device != "cpu":
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        settings.enable_mem_pattern = False  # it would keep a plan for every image size
        try:
            session = onnxruntime.InferenceSession(
                model, settings, providers=providers, enable_fallback=0
            )
        except Exception as error:  # its own classes share no base
            advice = "Check the device and its libraries, or upgrade onnxruntime."
            if "has no shape specified" in str(error):
                advice = "Export it again with --target gpu or --static, which keep the shapes."
            raise InputError(
                f"ONNX Runtime cannot open {folder} on {device}: {str(error).strip()}\n  {advice}"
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
