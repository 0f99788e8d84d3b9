"""`model.pt2`: a torch.export program."""

import io
from pathlib import Path

from d2trace.formats.base import Draft, Format, LoadOptions, Session, require_extra
from d2trace.formats.torch.session import session_for
from d2trace.passes import CHANNELS_LAST, FOLLOW_INPUT_DEVICE, LOOP_OVER_IMAGES, TIES_BY_INDEX
from d2trace.passes.runner import Pass, for_cpu, lazily
from d2trace.signature import Signature

_CPU = "d2trace.formats.torch.cpu."


class GraphModule(Format):
    name = "graphmodule"
    files = ("model.pt2",)
    extra = "torch"
    libraries = ("torch", "torchvision")
    precisions = ("fp32", "fp16", "bf16")
    devices = ("cpu", "cuda")
    passes = (
        CHANNELS_LAST,
        TIES_BY_INDEX,
        FOLLOW_INPUT_DEVICE,
        LOOP_OVER_IMAGES,
        Pass("winograd", "load", lazily(_CPU + "winograd"), for_cpu),
        Pass("row_pooling", "load", lazily(_CPU + "row_pooling"), for_cpu),
        Pass("fused_layers", "load", lazily(_CPU + "fused_layers"), for_cpu),
    )
    has_own_loader = True

    def save(self, draft: Draft, folder: Path) -> None:
        import torch

        from d2trace.formats.torch.bindings import bind_symbols
        from d2trace.formats.torch.cpu.at_load import useful_passes
        from d2trace.torch_export.exporting import exporting
        from d2trace.torch_export.program import to_program

        draft.passes.run("file", draft.graph)
        useful = useful_passes(draft.graph, draft.passes.names("graph"))
        draft.passes.applied += [one for one in draft.passes.due("load") if one.name in useful]
        # Through memory, so that a full disk is an ordinary OSError.
        with exporting():
            if draft.graph.meta.get("helped"):
                bind_symbols(draft.graph)
            torch.export.save(to_program(draft.graph), archive := io.BytesIO())
        (folder / self.files[0]).write_bytes(archive.getbuffer())

    def open(self, folder: Path, signature: Signature, options: LoadOptions) -> Session:
        require_extra(self.extra, *self.libraries)
        from d2trace.formats.torch.loading import load_stock, load_tuned

        path = folder / self.files[0]
        if options.stock:
            return session_for(load_stock(path, options), options, signature)
        names = options.passes if options.device == "cpu" else ()
        chosen = [one for one in self.passes if one.stage == "load" and one.name in names]
        return session_for(load_tuned(path, options, chosen), options, signature)
