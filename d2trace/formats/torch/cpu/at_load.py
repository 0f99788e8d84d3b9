"""The passes that `d2trace.load` applies to a GraphModule on a CPU. The file stays portable."""

from collections.abc import Collection, Iterable

from torch import fx

from d2trace.formats.torch.cpu import row_pooling
from d2trace.passes import winograd
from d2trace.passes.runner import Pass, PassRunner
from d2trace.settings import ExportSettings


def useful_passes(graph: fx.GraphModule, applied: Collection[str]) -> list[str]:
    useful = {
        "winograd": winograd.plans(graph, "graphmodule"),
        "row_pooling": row_pooling.candidates(graph),
        "fused_layers": "channels_last" in applied,
    }
    return [name for name in useful if useful[name]]


def apply(graph: fx.GraphModule, passes: Iterable[Pass]) -> None:
    if PassRunner(passes, ExportSettings()).run("load", graph):
        graph.recompile()
