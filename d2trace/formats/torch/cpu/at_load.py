"""The passes that `d2trace.load` applies to a GraphModule on a CPU. The file stays portable."""

from collections.abc import Collection

from torch import fx

from d2trace.formats.passes import winograd
from d2trace.formats.passes.runner import Pass, PassRunner
from d2trace.formats.torch.cpu import row_pooling
from d2trace.settings import ExportSettings
from d2trace.tracing.torch_private import onednn


def useful_passes(graph: fx.GraphModule, applied: Collection[str]) -> list[str]:
    useful = {
        "winograd": winograd.plans(graph),
        "row_pooling": row_pooling.candidates(graph),
        "fused_layers": "channels_last" in applied,
    }
    return [name for name in useful if useful[name]]


def apply(graph: fx.GraphModule, passes: Collection[Pass]) -> None:
    if onednn.has_onednn() and any(one.name in ("winograd", "fused_layers") for one in passes):
        onednn.check_operators()
    if PassRunner(passes, ExportSettings()).run("load", graph):
        graph.recompile()
