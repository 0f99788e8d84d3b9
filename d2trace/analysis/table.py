"""The table of layers."""

import textwrap

from tabulate import tabulate
from torch import nn

from d2trace.analysis.flops import Flops
from d2trace.analysis.layer_graph import LayerGraph, Shape


def shapes_text(shapes: list[Shape]) -> str:
    if not shapes:
        return ""
    first = "x".join(map(str, shapes[0])) or "scalar"
    return first if len(shapes) == 1 else f"{first} +{len(shapes) - 1}"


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
