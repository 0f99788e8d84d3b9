"""`model.pt2`: a torch.export program."""

import io
import json
from pathlib import Path

from d2trace.formats.base import Draft, LoadOptions, Session
from d2trace.formats.passes.runner import for_cpu, passes_in
from d2trace.formats.torch import cpu
from d2trace.formats.torch.session import TorchFormat, session_for
from d2trace.settings import ExportSettings
from d2trace.signature import Signature

_pass = passes_in(cpu.__name__)


def _in_cpu_types(settings: ExportSettings) -> bool:
    return not settings.for_accelerators and settings.precision in ("fp32", "bf16")


class GraphModule(TorchFormat):
    name = "graphmodule"
    files = ("model.pt2",)
    passes = (
        *TorchFormat.passes,
        passes_in(__package__)("for_compilers", "converted"),
        _pass("winograd", "load", for_cpu),
        _pass("row_pooling", "load", _in_cpu_types),
        _pass("fused_layers", "load", _in_cpu_types),
    )
    has_own_loader = True

    def save(self, draft: Draft, folder: Path) -> None:
        import torch

        from d2trace.capture.graph.exporting import exporting
        from d2trace.capture.graph.program import to_program
        from d2trace.capture.module.boundaries import stages_of
        from d2trace.formats.torch.bindings import bind_symbols
        from d2trace.formats.torch.cpu.at_load import useful_passes
        from d2trace.formats.torch.loading import STAGES

        draft.passes.run("file", draft.graph)
        useful = useful_passes(draft.graph, draft.passes.names("graph"))
        draft.passes.applied += [one for one in draft.passes.due("load") if one.name in useful]
        stages = json.dumps(stages_of(draft.graph))
        # Through memory, so that a full disk is an ordinary OSError.
        with exporting():
            draft.passes.run("converted", draft.graph)
            if draft.graph.meta.get("helped"):
                bind_symbols(draft.graph)
            torch.export.save(
                to_program(draft.graph), archive := io.BytesIO(), extra_files={STAGES: stages}
            )
        (folder / self.files[0]).write_bytes(archive.getbuffer())

    def open(self, folder: Path, signature: Signature, options: LoadOptions) -> Session:
        self.require()
        from d2trace.formats.torch.loading import load_stock, load_tuned

        path = folder / self.files[0]
        if options.stock:
            return session_for(load_stock(path, options), options, signature)
        names = options.passes if options.device == "cpu" else ()
        chosen = [one for one in self.passes if one.stage == "load" and one.name in names]
        return session_for(load_tuned(path, options, chosen), options, signature)
