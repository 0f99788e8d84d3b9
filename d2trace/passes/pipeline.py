"""Runs passes over a captured graph."""

from collections.abc import Iterable
from importlib import import_module

from torch import fx

from d2trace.passes import dead_code
from d2trace.tracing.exporting import exporting


def run_passes(module: fx.GraphModule, names: Iterable[str]) -> list[str]:
    """Apply the named passes in place, and list those that changed something."""
    applied = []
    with exporting():
        dead_code.apply(module)
        for name in names:
            if import_module(f"d2trace.passes.{name}").apply(module):
                dead_code.apply(module)
                applied.append(name)
    module.graph.lint()
    module.recompile()
    return applied
