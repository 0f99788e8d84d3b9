"""`model.aoti.pt2`: an AOTInductor package, compiled for this kind of CPU. It runs from C++ too."""

from pathlib import Path
from typing import Any

from d2trace.errors import InputError, TraceError, first_line
from d2trace.formats.base import Draft, LoadOptions, Session
from d2trace.formats.passes import CHANNELS_LAST, LOOP_OVER_IMAGES, TIES_BY_INDEX
from d2trace.formats.torch.blank_paths import blank_paths
from d2trace.formats.torch.session import TorchFormat, session_for
from d2trace.settings import ExportSettings
from d2trace.signature import THRESHOLD_NAME, Signature


class Aoti(TorchFormat):
    name = "aoti"
    files = ("model.aoti.pt2",)
    precisions = ("fp32",)
    passes = (CHANNELS_LAST, TIES_BY_INDEX, LOOP_OVER_IMAGES)
    is_compiled = True
    is_code = True

    def check(self, settings: ExportSettings) -> None:
        if settings.target != "cpu":
            raise InputError("aoti packages are compiled for the CPU only\n  Use --format onnx.")

    def save(self, draft: Draft, folder: Path) -> None:
        from d2trace.capture.graph.program import to_program
        from d2trace.capture.graph.shape_rules import COMPILER_RULES, direct_shape_rules
        from d2trace.tracing.quiet import quiet
        from d2trace.tracing.torch_private import aoti_compile

        draft.passes.run("file", draft.graph)
        # A constant would be compiled in, so the threshold is a last input.
        stored = {
            name: str(value.item())
            for name, value in draft.graph.named_buffers()
            if name == THRESHOLD_NAME
        }
        options = {"aot_inductor.metadata": stored, "cpp.dynamic_threads": True}
        try:
            with direct_shape_rules(COMPILER_RULES), quiet():
                aoti_compile(
                    to_program(draft.graph, tuple(stored)),
                    package_path=str(folder / self.files[0]),
                    inductor_configs=options,
                )
        except Exception as error:
            raise TraceError(
                f"AOTInductor cannot compile this graph: {first_line(error)}\n"
                "  --traceback shows torch's report. Free sizes need a newer torch than 2.10; "
                "or use --static, or --format onnx, which needs no compiler."
            ) from error
        blank_paths(folder / self.files[0])

    def open(self, folder: Path, signature: Signature, options: LoadOptions) -> Session:
        self.require()
        import torch

        # The loader uses the code cache without importing it.
        from d2trace.tracing.torch_private import aoti_load, inductor_codecache  # noqa: F401

        if options.device != "cpu":
            raise InputError(f"an aoti package runs on the CPU, not {options.device}\n  Use cpu.")
        try:
            compiled = aoti_load(str(folder / self.files[0]))
        except RuntimeError as error:
            raise InputError(
                f"torch {torch.__version__} cannot open {folder}: {first_line(error)}\n"
                "  A package fits one release of torch and one kind of CPU: export again here."
            ) from error

        class Package(torch.nn.Module):
            def forward(self, *inputs: Any) -> Any:
                return compiled(*inputs, *self.buffers())

        module = Package()
        if (threshold := compiled.get_metadata().get(THRESHOLD_NAME)) is not None:
            module.register_buffer(THRESHOLD_NAME, torch.tensor(float(threshold)))
        return session_for(module, options, signature)
