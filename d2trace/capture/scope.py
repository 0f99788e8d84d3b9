"""The one way in to tracing a model's own code: stand-ins, branches, and what went wrong."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from d2trace.capture.explain import explained
from d2trace.rewrites.registry import rewrites_applied
from d2trace.torch_export.exporting import export_graph
from d2trace.tracing.overrides import overrides_applied


@dataclass(frozen=True)
class Traced:
    graph: fx.GraphModule
    rewrites: list[str]  # the stand-ins that were called, for the manifest
    tunings: set[str]  # the "capture" passes that took effect
    branches: list[dict[str, Any]]  # each branch on data: file, line, code, handling


def trace_graph(
    model: nn.Module,
    adapter: nn.Module,
    examples: dict[str, Tensor],
    free_axes: dict[str, dict[int, tuple[str, int, int]]],
    skip: Collection[str] = (),
) -> Traced:
    """Trace `adapter`, which calls `model`. Its `forward` may run more than once."""
    with explained(model), rewrites_applied(model, skip) as used, overrides_applied() as overridden:
        graph = export_graph(adapter, examples, free_axes)
    rewrites = sorted(
        {one.name for one in overridden} | {one.name for one in used if not one.tuning}
    )
    return Traced(graph, rewrites, {entry.tuning for entry in used if entry.tuning}, [])
