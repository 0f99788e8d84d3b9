"""Runs the passes over a captured graph."""

from torch import fx

from d2trace.capture.captured import Captured
from d2trace.capture.graph.exporting import exporting
from d2trace.capture.graph.finishing import finish
from d2trace.capture.graph.program import symbols_in
from d2trace.formats.passes import dead_code
from d2trace.formats.passes.accelerators import accelerator_notes
from d2trace.formats.passes.runner import PassRunner


def run_passes(module: fx.GraphModule, passes: PassRunner) -> None:
    with exporting():
        dead_code.apply(module)
        passes.run("graph", module, tidy=dead_code.apply)
        finish(module)
    module.graph.lint()
    module.recompile()


def tune(captured: Captured, passes: PassRunner) -> None:
    """Changes its graph, and adds to its notes."""
    graph = captured.graph
    passes.run("capture", captured.tunings)
    run_passes(graph, passes)
    if captured.part is None:
        captured.notes.extend(accelerator_notes(graph, passes.settings, captured.own_code))
    else:  # torch warns, at every load, of a range for a size that nothing has
        used, ranges = symbols_in(graph.graph.nodes), graph.meta["ranges"]
        graph.meta["ranges"] = {size: span for size, span in ranges.items() if size in used}
    captured.notes.extend(graph.meta.pop("notes", ()))
