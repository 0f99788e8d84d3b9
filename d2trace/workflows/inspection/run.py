"""`inspect_model`: what `d2trace inspect` does."""

import os
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate
from torch import nn

from d2trace.errors import InputError
from d2trace.models import running
from d2trace.models.build import build_model
from d2trace.models.copies import cpu_copy
from d2trace.models.info import INFO_ATTRIBUTE
from d2trace.tracing.state import modes_restored, random_state_kept
from d2trace.verify.detector.input_axes import with_input_axes
from d2trace.verify.samples import picture_for
from d2trace.workflows.inspection import picture
from d2trace.workflows.inspection.flops import Flops, count_flops
from d2trace.workflows.inspection.layer_graph import LayerGraph, follow, shapes_text


@dataclass(frozen=True)
class Inspection:
    """As text, it is the table of layers."""

    table: str
    layers: LayerGraph
    flops: Flops

    def __str__(self) -> str:
        return self.table


def inspect_model(
    model: Any,
    *,
    graph: str | os.PathLike | None = None,
    depth: int = 3,
    sample_image: Any = None,
    pixel_range: tuple[float, float] | None = None,
    forward_only: Iterable[str] = (),
    progress: Callable[[str], None] | None = None,
    **build_options: Any,
) -> Inspection:
    """List the layers of a live model or a config, and draw them in the file `graph`.

    `build_options` are those of `build_model`, such as `weights`, `imports` and `trust_code`.
    """
    say = progress or (lambda _message: None)
    if depth < 1:
        raise InputError(f"--depth must be at least 1, not {depth}")
    if graph:
        picture.check_destination(Path(graph))
    if not isinstance(model, nn.Module):
        model = build_model(model, **build_options)
    elif given := [name for name, value in build_options.items() if value]:
        raise InputError(
            f"a live model is inspected as it is\n  Pass {' and '.join(given)} to build_model."
        )
    if (info := running.info_of(model)).examples:
        model = cpu_copy(model)
        setattr(model, INFO_ATTRIBUTE, with_input_axes(model, info))
    with random_state_kept(), modes_restored(model):
        pixels = picture_for(running.info_of(model).rule, sample_image, pixel_range)
        image = running.network_input(model, pixels)
        network = partial(running.run_network, model.eval())
        say("following the layers")
        layers = follow(model, network, image, depth, forward_only)
        say("counting FLOPs")
        flops = count_flops(model, network, image)
    if graph:
        picture.draw(layers, Path(graph))
        say(f"drew {graph}")
    return Inspection(layer_table(model, layers, flops), layers, flops)


def _short(count: int) -> str:
    for unit, size in (("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size:
            return f"{count / size:.2f}{unit}"
    return str(count)


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def layer_table(model: nn.Module, graph: LayerGraph, flops: Flops) -> str:
    rows = [
        (
            path,
            step.kind,
            shapes_text(step.shapes),
            step.calls,
            _short(_parameters(model.get_submodule(path))),
            _short(flops.by_module.get(path, 0)),
            step.source,
        )
        for path, step in graph.modules.items()
    ]
    headers = ("layer", "class", "output", "calls", "parameters", "FLOPs", "called at")
    align = ("left",) * 3 + ("right",) * 3 + ("left",)
    lines = [
        tabulate(rows, headers, disable_numparse=True, colalign=align),
        "",
        f"Total for a {shapes_text(graph.steps[0].shapes)} input: {_short(_parameters(model))} "
        f"parameters, {_short(flops.total)} FLOPs (a multiply-add counts as one).",
    ]
    if flops.uncounted:
        listed = ", ".join(f"{name}({calls})" for name, calls in flops.uncounted.items())
        lines.append(textwrap.fill(f"Left out of the FLOPs, with their calls: {listed}", 100))
    return "\n".join(lines)
