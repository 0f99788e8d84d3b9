"""Runs passes over a captured graph."""

from collections.abc import Collection, Iterable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from torch import fx, nn

from d2trace.capture.options import GraphOptions
from d2trace.capture.working_copy import working_copy
from d2trace.models.info import ModelInfo
from d2trace.passes import dead_code
from d2trace.torch_export.exporting import exporting

if TYPE_CHECKING:
    from d2trace.capture.capture import Captured

_HOMES = {
    "early_nms_stop": "d2trace.formats.onnx.early_nms_stop",
    "functional_form": "d2trace.formats.onnx.functional_form",
    "onnx_spelling": "d2trace.formats.onnx.spelling",
}


def run_passes(module: fx.GraphModule, names: Iterable[str]) -> list[str]:
    """Apply the named passes in place, and list those that changed something."""
    applied = []
    with exporting():
        dead_code.apply(module)
        for name in names:
            if import_module(_HOMES.get(name, f"d2trace.passes.{name}")).apply(module):
                dead_code.apply(module)
                applied.append(name)
    module.graph.lint()
    module.recompile()
    return applied


def tuned_graph(
    model: nn.Module,
    info: ModelInfo,
    options: GraphOptions,
    passes: Sequence[str],
    skip: Collection[str],
) -> "Captured":
    """Captures a copy of `model`, and applies those of `passes` that are not in `skip`."""
    from d2trace.capture.capture import capture

    copy = working_copy(model, options.score_threshold, options.features)
    captured = capture(copy, info, options, skip)
    captured.passes += run_passes(captured.graph, [name for name in passes if name not in skip])
    return captured
