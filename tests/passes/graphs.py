"""Captures a bare module, and takes it through a format's save and load."""

import torch

from d2trace.formats import SaveOptions, get_format
from d2trace.manifest import Manifest, TensorSpec
from d2trace.passes.pipeline import run_passes
from d2trace.publish import checksums
from d2trace.rewrites.registry import rewrites_applied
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
    specs = [TensorSpec("image", "float32", shape)], [TensorSpec("y", "float32", result)]
    manifest = Manifest(format, *specs)
    manifest.passes = run_passes(graph, file_format.PASSES)
    file_format.save(graph, folder, manifest, SaveOptions(skip_passes=skip))
    manifest.checksums = checksums(folder)
    run = file_format.open_session(folder, manifest, device="cpu", threads=1, score_threshold=None)
    used = {*manifest.passes, *manifest.load_passes}
    return lambda x: torch.tensor(run({"image": x.numpy()})["y"]), used
