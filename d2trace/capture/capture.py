"""Captures a whole detector as one graph of ATen operators."""

from dataclasses import dataclass

import torch
from torch import fx, nn

from d2trace.capture.adapter import Adapter
from d2trace.capture.explain import explained
from d2trace.capture.resize import MAX_SIDE
from d2trace.manifest import TensorSpec
from d2trace.models.info import ModelInfo
from d2trace.passes.pipeline import run_passes
from d2trace.passes.runner import PassRunner
from d2trace.rewrites.registry import rewrites_applied
from d2trace.signature import Signature
from d2trace.torch_export.exporting import export_graph
from d2trace.tracing.overrides import overrides_applied

_TRACED_SIZE = (34, 46)  # any will do: the model only ever sees symbols


@dataclass(frozen=True)
class Captured:
    graph: fx.GraphModule
    signature: Signature
    rewrites: list[str]


def capture(model: nn.Module, info: ModelInfo, passes: PassRunner) -> Captured:
    """`model` must be a working copy: the graph takes over its weights."""
    options = passes.settings
    skip = options.skip_passes
    adapter = Adapter(model, info, options)
    batch = [options.batch] if options.batch else []
    examples = {"image": torch.zeros(*batch, *(options.static or _TRACED_SIZE), 3).byte()}
    axes = {} if options.static else {len(batch): "height", len(batch) + 1: "width"}
    free_axes = {"image": {axis: (name, 1, MAX_SIDE) for axis, name in axes.items()}}
    inputs = [
        TensorSpec("image", "uint8", [*batch, *(options.static or axes.values()), 3], kind="image")
    ]
    if info.proposal_limit is not None:
        examples["proposals"] = torch.zeros(7, 4)
        free_axes["proposals"] = {0: ("proposals", 0, 2**24)}
        inputs.append(TensorSpec("proposals", "float32", ["proposals", 4], kind="box"))

    with explained(model), rewrites_applied(model, skip) as used, overrides_applied() as overridden:
        graph = export_graph(adapter, examples, free_axes)

    (results,) = graph.graph.output_node().args
    outputs = [
        _describe(name, node.meta["val"], adapter.row_kinds().get(name, "image"))
        for name, node in results.items()
    ]
    rewrites = sorted({entry.name for entry in used if not entry.tuning} | set(overridden))
    passes.run("capture", {entry.tuning for entry in used})
    run_passes(graph, passes)
    return Captured(graph, Signature(tuple(inputs), tuple(outputs)), rewrites)


def _describe(name: str, value: torch.Tensor, per: str) -> TensorSpec:
    free = [f"{name}_{axis}" for axis in range(value.ndim)]
    if name in ("masks", "semantic", "panoptic"):
        free[-2:] = "height", "width"
    if per != "image":
        free[0] = f"{per}s"
    shape = [size if isinstance(size, int) else label for size, label in zip(value.shape, free)]
    return TensorSpec(name, str(value.dtype).removeprefix("torch."), shape, per)
