"""Arithmetic per module, counted by fvcore, with what it could not count."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from fvcore.nn import FlopCountAnalysis
from torch import nn

from d2trace.tracing.state import tensors_in


@dataclass
class Flops:
    """As in fvcore and detectron2, one multiply-add is one FLOP."""

    total: int
    by_module: dict[str, int]
    uncounted: dict[str, int]  # operator -> calls


class _Runner(nn.Module):
    def __init__(self, model: nn.Module, run: Callable[[torch.Tensor], Any]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The trace drops whatever reaches the result only through Python, so return every result.
        seen: list[torch.Tensor] = []
        with ExitStack() as stack:
            for module in self.model.modules():
                hook = module.register_forward_hook(lambda _, __, out: seen.extend(tensors_in(out)))
                stack.enter_context(hook)
            results = tensors_in(self.run(image))
        return (*results, *seen)


def count_flops(model: nn.Module, run: Callable[[torch.Tensor], Any], image: torch.Tensor) -> Flops:
    analysis = FlopCountAnalysis(_Runner(model, run), (image,))
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about reusing the trace, which nobody does.
        counts = analysis.by_module()
    by_module = {path.removeprefix("model."): int(count) for path, count in counts.items()}
    return Flops(int(counts[""]), by_module, dict(analysis.unsupported_ops().most_common()))
