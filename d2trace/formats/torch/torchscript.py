"""`model.ts`: TorchScript, compiled from the graph's code so that no size is traced in."""

import warnings
from pathlib import Path

from d2trace.formats.base import Draft, LoadOptions, Session
from d2trace.formats.torch.session import TorchFormat, session_for
from d2trace.signature import Signature


class TorchScript(TorchFormat):
    name = "torchscript"
    files = ("model.ts",)
    is_code = True

    def save(self, draft: Draft, folder: Path) -> None:
        from d2trace.formats.torch.scripting import save_script, script_graph

        draft.passes.run("file", draft.graph)
        save_script(script_graph(draft.graph), folder / self.files[0])

    def open(self, folder: Path, signature: Signature, options: LoadOptions) -> Session:
        self.require()
        import torch

        with warnings.catch_warnings(), open(folder / self.files[0], "rb") as file:
            warnings.simplefilter("ignore")
            module = torch.jit.load(file, map_location="cpu")
        # The optimising executor spends seconds compiling anew for each new image size.
        return session_for(module, options, signature, lambda: torch.jit.optimized_execution(False))
