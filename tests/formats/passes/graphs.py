"""Captures a bare module, and takes it through a format's save and load."""

import torch

from d2trace.capture.graph.exporting import export_graph
from d2trace.capture.rewrites.registry import rewrites_applied
from d2trace.formats import FORMATS, get_format, passes_for
from d2trace.formats.base import Draft, LoadOptions
from d2trace.formats.passes import PORTABLE, pipeline
from d2trace.formats.passes.runner import PassRunner
from d2trace.manifest import Labels, TensorSpec
from d2trace.settings import ExportSettings
from d2trace.signature import Signature


def graph_of(module, example, axes):
    with rewrites_applied(module):
        free = {axis: (f"side{axis}", 1, 200) for axis in axes}
        return export_graph(module.eval(), {"image": example}, {"image": free})


def saved(module, example, axes, format, folder, **settings):
    """A function that opens the file with some `LoadOptions`, and the passes that were used."""
    graph, file_format = graph_of(module, example, axes), get_format(format)
    shape = [f"n{axis}" if axis in axes else size for axis, size in enumerate(example.shape)]
    outputs = [
        TensorSpec(name, "", [f"{name}{axis}" for axis in range(node.meta["val"].ndim)])
        for name, node in graph.graph.output_node().args[0].items()
    ]
    signature = Signature((TensorSpec("image", "float32", shape),), tuple(outputs))
    calibration = settings.pop("calibration", None)
    passes = passes_for(ExportSettings(format=format, **settings))
    pipeline.run_passes(graph, passes)
    file_format.save(Draft(graph, signature, Labels(), passes, calibration), folder)

    def load(**options):
        usual = {"threads": 1, "passes": tuple(passes.names("load")), "identity": str(folder)}
        run = file_format.open(folder, signature, LoadOptions(**usual | options))
        return lambda x: {k: torch.tensor(v) for k, v in run({"image": x.numpy()}).items()}

    return load, {one.name for one in passes.applied}


def saved_and_loaded(module, example, axes, format, folder, skip=()):
    """For a module that returns {"y": ...}: a function to y, and the passes that were used."""
    load, used = saved(module, example, axes, format, folder, skip_passes=frozenset(skip))
    run = load()
    return lambda x: run(x)["y"], used


def run_passes(graph, names, *images):
    """Runs the named "graph" passes, and lists those that changed something."""
    known = [*PORTABLE, *(one for format in FORMATS.values() for one in format.passes)]
    by_name = {one.name: one for one in known if one.stage == "graph"}
    settings = ExportSettings(
        precision="fp16", examples=lambda: [{"image": x.numpy()} for x in images]
    )
    passes = PassRunner([by_name[name] for name in names], settings)
    pipeline.run_passes(graph, passes)
    return passes.names("graph")
