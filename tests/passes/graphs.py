"""Captures a bare module, and takes it through a format's save and load."""

import torch

from d2trace.formats import FORMATS, get_format, passes_for
from d2trace.formats.base import Draft, LoadOptions
from d2trace.manifest import Labels, TensorSpec
from d2trace.passes import PORTABLE, pipeline
from d2trace.passes.runner import PassRunner
from d2trace.rewrites.registry import rewrites_applied
from d2trace.settings import ExportSettings
from d2trace.signature import Signature
from d2trace.torch_export.exporting import export_graph


def graph_of(module, example, axes):
    with rewrites_applied(module):
        free = {axis: (f"side{axis}", 1, 200) for axis in axes}
        return export_graph(module.eval(), {"image": example}, {"image": free})


def saved_and_loaded(module, example, axes, format, folder, skip=()):
    """For a module that returns {"y": ...}: a function to y, and the passes that were used."""
    graph, file_format = graph_of(module, example, axes), get_format(format)
    shape = [f"n{axis}" if axis in axes else size for axis, size in enumerate(example.shape)]
    result = [f"m{axis}" for axis in range(module(example)["y"].ndim)]
    signature = Signature(
        (TensorSpec("image", "float32", shape),), (TensorSpec("y", "float32", result),)
    )
    passes = passes_for(ExportSettings(format, skip_passes=frozenset(skip)))
    pipeline.run_passes(graph, passes)
    file_format.save(Draft(graph, signature, Labels(), passes), folder)
    options = LoadOptions(threads=1, passes=tuple(passes.names("load")), identity=str(folder))
    run = file_format.open(folder, signature, options)
    return lambda x: torch.tensor(run({"image": x.numpy()})["y"]), {p.name for p in passes.applied}


def run_passes(graph, names):
    """Runs the named "graph" passes, and lists those that changed something."""
    known = [*PORTABLE, *(one for format in FORMATS.values() for one in format.passes)]
    by_name = {one.name: one for one in known if one.stage == "graph"}
    passes = PassRunner([by_name[name] for name in names], ExportSettings(precision="fp16"))
    pipeline.run_passes(graph, passes)
    return passes.names("graph")
