"""The modules that torch.ao and torchao put in a model before it is converted."""

from typing import Any

import torch
from torch import nn

from d2trace.capture.quantized.grid import Grid, unsupported
from d2trace.errors import InputError

_PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric)


def is_fake_quantizer(module: nn.Module) -> bool:
    return descends_from(module, "FakeQuantizeBase")


def is_observer(module: nn.Module) -> bool:
    """One that only looks, or the part of a fake quantizer that does."""
    return descends_from(module, "ObserverBase")


def descends_from(module: nn.Module, name: str) -> bool:
    """By name, since each of the two libraries has classes of its own."""
    return any(
        c.__name__ == name and c.__module__.startswith("torch") for c in type(module).__mro__
    )


def rounds(module: Any) -> bool:
    return is_fake_quantizer(module) and bool(module.fake_quant_enabled)


def freeze_scales(model: nn.Module) -> list[str]:
    """Stops each call from moving the scales. Returns a note if any were moving."""
    moving = False
    for module in filter(is_fake_quantizer, model.modules()):
        # Learnable ones have a flag of their own.
        moving |= rounds(module) and bool(
            getattr(module, "static_enabled", module.observer_enabled)
        )
        module.disable_observer()
    return ["the model's observers were still on; its scales were fixed as they stand"] * moving


def grid_of(quantizer: Any, path: str) -> Grid:
    """What a fake quantizer with fixed scales does."""
    observer = quantizer.activation_post_process
    least = getattr(observer, "min_val", None)
    if getattr(observer, "is_dynamic", False):
        raise unsupported(f"{path} picks a new scale for each input")
    if least is not None and not (least.numel() and least.isfinite().all()):
        raise InputError(
            f"{path} has seen no data, so it has no scale\n"
            "  Train or run the model on some images, with its observers on, before you export."
        )
    axis = quantizer.ch_axis if quantizer.qscheme in _PER_CHANNEL else None
    steps = torch.arange(-300, 300) + 0.25
    steps = steps.expand(quantizer.scale.numel(), -1)
    steps = steps.reshape(*[1] * (axis or 0), *steps.shape)
    quantizer(steps)  # the fused kind works its scale out as it runs
    grid = Grid(quantizer.scale, quantizer.zero_point, observer.quant_min, observer.quant_max, axis)
    sample = steps * torch.as_tensor(grid.scale).reshape(-1, 1)
    if not torch.allclose(grid(sample), quantizer(sample), rtol=1e-4, atol=0):
        raise unsupported(f"{path} does more than round to its scale and zero point")
    return grid
