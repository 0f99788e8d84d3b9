"""Finds the operators whose values fp16 cannot hold, by running the graph on example inputs."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from d2trace.capture.graph.editing import BETWEEN_LAYERS
from d2trace.capture.graph.finishing import finish
from d2trace.signature import THRESHOLD_NAME

_HEADROOM = 16  # for images that drive a layer harder, or less hard, than any example
_MOST = torch.finfo(torch.float16).max / _HEADROOM
_LEAST = torch.finfo(torch.float16).smallest_normal * _HEADROOM


def out_of_range(
    module: fx.GraphModule, nodes: Collection[fx.Node], examples: Iterable[dict[str, np.ndarray]]
) -> set[fx.Node]:
    """Those of `nodes` that read or give a tensor whose peak is too high or too low, and those that
    no example reached."""
    runnable, peaks = _runnable_copy(module), {node.name: list[float]() for node in nodes}
    for example in examples:
        try:
            with torch.no_grad():
                _Gauge(runnable, peaks).run(*map(torch.tensor, example.values()))
        except (RuntimeError, AssertionError, IndexError):
            continue  # the model refuses this input; what ran until then is measured
    return {node for node in nodes if not _fits(node, peaks[node.name])}


def _fits(node: fx.Node, peaks: list[float]) -> bool:
    """`peaks` are those of the node's tensors, in order, and then of its result."""
    if not peaks or not all(peak <= _MOST for peak in peaks):
        return False
    # What is added may be as small as it likes: a bias, or one term of a sum.
    factors = [] if node.target in BETWEEN_LAYERS else peaks[:2]
    return not any(0 < peak < _LEAST for peak in (*factors, peaks[-1]))


def _runnable_copy(module: fx.GraphModule) -> fx.GraphModule:
    """Shares the weights and the names of the nodes. At a threshold of 0, every head gets rows."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = fx.GraphModule(module, graph)
    copy.meta.update(module.meta)
    finish(copy)
    if hasattr(copy, THRESHOLD_NAME):
        setattr(copy, THRESHOLD_NAME, torch.tensor(0.0))
    return copy


class _Gauge(fx.Interpreter):
    """Raises the `peaks` of the nodes that it runs."""

    def __init__(self, module: fx.GraphModule, peaks: dict[str, list[float]]) -> None:
        super().__init__(module)
        self.peaks = peaks

    def run_node(self, node: fx.Node) -> Any:
        args, _ = self.fetch_args_kwargs_from_env(node)
        if node.target is torch.ops.higher_order.cond:
            test, then, otherwise, operands = args
            return _Gauge(then if test else otherwise, self.peaks).run(*operands)
        if node.op != "call_function" or node.name not in self.peaks:
            return super().run_node(node)
        seen = [_peak(given) for given in args if isinstance(given, Tensor)]  # before any write
        result = super().run_node(node)
        if result.numel():
            seen.append(_peak(result))
            self.peaks[node.name] = list(map(max, seen, self.peaks[node.name] or seen))
        return result


def _peak(values: Tensor) -> float:
    peak = float(values.abs().max()) if values.numel() else 0.0
    return math.inf if math.isnan(peak) else peak
