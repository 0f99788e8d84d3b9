"""Runs the "graph" passes over a captured graph."""

from torch import fx

from d2trace.passes import dead_code
from d2trace.passes.runner import PassRunner
from d2trace.torch_export.exporting import exporting
from d2trace.torch_export.finishing import finish


def run_passes(module: fx.GraphModule, passes: PassRunner) -> None:
    with exporting():
        dead_code.apply(module)
        passes.run("graph", module, tidy=dead_code.apply)
        finish(module)
    module.graph.lint()
    module.recompile()
