"""The passes that `d2trace.load` applies to a GraphModule on a CPU. The file stays portable."""

from collections.abc import Collection

from torch import fx

from d2trace.formats.torch.cpu import fused_layers
from d2trace.formats.torch.cpu import row_pooling as row_pooling_torch
from d2trace.formats.torch.cpu import winograd as winograd_torch
from d2trace.passes import winograd

_PASSES = {
    "winograd": winograd_torch.apply,
    "row_pooling": row_pooling_torch.apply,
    "fused_layers": fused_layers.apply,
}


def useful_passes(graph: fx.GraphModule, applied: Collection[str]) -> list[str]:
    useful = {
        "winograd": winograd.plans(graph, "graphmodule"),
        "row_pooling": row_pooling_torch.candidates(graph),
        "fused_layers": "channels_last" in applied,
    }
    return [name for name in _PASSES if useful[name]]


def apply(graph: fx.GraphModule, names: Collection[str]) -> None:
    changed = [run(graph) for name, run in _PASSES.items() if name in names]
    if any(changed):
        graph.recompile()
