"""`model.xml` with `model.bin`, run by OpenVINO."""

from pathlib import Path

from d2trace.errors import TraceError
from d2trace.formats.base import Draft, Format, LoadOptions, Session, require_extra
from d2trace.formats.onnx import LAST, SPELL, TRANSLATE
from d2trace.formats.passes.runner import for_cpu, passes_in
from d2trace.settings import ExportSettings
from d2trace.signature import Signature

_pass = passes_in(__name__)


class OpenVino(Format):
    name = "openvino"
    files = ("model.xml", "model.bin")
    extra = "openvino"
    libraries = ("openvino",)
    precisions = ("fp32", "fp16", "bf16", "int8", "mixed")
    has_own_loader = True
    widens_16_bits = True
    # No row_pooling: OpenVINO's own RoiAlign is fast.
    passes = (
        *SPELL,
        _pass("exact_roundings", "graph", optional=False),
        _pass("check_products", "graph", optional=False),
        *TRANSLATE,
        _pass("guard_loops", "file", optional=False),
        _pass("sized_upsampling", "file", lambda settings: not settings.for_accelerators),
        _pass("winograd", "file", for_cpu),
        _pass(
            "winograd_by_rows",
            "file",
            lambda settings: settings.precision == "bf16" and not settings.for_accelerators,
        ),
        _pass("pool_channels_last", "file", for_cpu),
        LAST,
        _pass("exact_operators", "converted", optional=False),
        _pass("pin_precision", "converted"),
    )

    def needs(self, settings: ExportSettings) -> tuple[str, ...]:
        quantiser = [] if settings.calibrate is None else ["nncf"]
        return "openvino", "onnx", "onnx_ir", "onnxscript", *quantiser

    def save(self, draft: Draft, folder: Path) -> None:
        import openvino
        from openvino.frontend.onnx import OpExtension

        from d2trace.formats.onnx.export import to_onnx
        from d2trace.formats.onnx.files import temporary_file
        from d2trace.formats.openvino.pin_precision import is_pinned, mark_layers
        from d2trace.formats.openvino.winograd_by_rows import INTERLEAVE

        core = openvino.Core()
        core.add_extension(OpExtension(f"opset2.{INTERLEAVE}", INTERLEAVE))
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
        draft.passes.run("converted", model)
        try:
            openvino.save_model(model, folder / self.files[0], compress_to_fp16=False)
        except RuntimeError as error:  # how it reports a full disk
            raise OSError(f"OpenVINO could not write its files: {error}") from error
        if is_pinned(model):
            mark_layers(folder / self.files[0])

    def write_rounding_copy(self, folder: Path, copy: Path) -> None:
        from d2trace.formats.openvino.rounding_copy import write_copy

        write_copy(folder / self.files[0], copy / self.files[0])

    def open(self, folder: Path, signature: Signature, options: LoadOptions) -> Session:
        require_extra(self.extra, "openvino")
        from d2trace.formats.openvino.session import OpenVinoSession

        return OpenVinoSession(folder / self.files[0], signature.names(), options)
