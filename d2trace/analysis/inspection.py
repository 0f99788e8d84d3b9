"""`inspect_model`: what `d2trace inspect` does."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from d2trace.analysis import picture, samples
from d2trace.analysis.flops import Flops, count_flops
from d2trace.analysis.layer_graph import LayerGraph, follow
from d2trace.analysis.table import layer_table
from d2trace.errors import InputError
from d2trace.models.build import build_model
from d2trace.tracing.state import modes_restored, random_state_kept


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
    with random_state_kept(), modes_restored(model):
        image = samples.network_input(model, samples.picture_for(model, sample_image, pixel_range))
        network = partial(samples.run_network, model.eval())
        say("following the layers")
        layers = follow(model, network, image, depth, forward_only)
        say("counting FLOPs")
        flops = count_flops(model, network, image)
    if graph:
        picture.draw(layers, Path(graph))
        say(f"drew {graph}")
    return Inspection(layer_table(model, layers, flops), layers, flops)
