"""detectron2's test-time resize in standard operators, equal to Pillow's bit for bit.

Runtimes disagree on antialiased resizing, and one grey level can move a score past the limit. So
this does Pillow's own fixed-point arithmetic. It needs neither 64-bit floats nor 64-bit integers,
which OpenVINO lacks.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from d2trace.models.info import InputRule
from d2trace.settings import MAX_SIDE
from d2trace.torch_export.shapes import fresh_size, size_tensor

_HALF_PRECISION = 2048  # Pillow's weights have 22 bits; each half sums exactly in float32
_UNIT = 1 / _HALF_PRECISION


def _floor_divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Exact even where a runtime divides integers as floats."""
    guess = (numerator.float() / denominator.float()).floor().long()
    rest = numerator - guess * denominator
    return guess + (rest >= denominator).long() - (rest < 0).long()


def _sides_in_floats(short: Any, long: Any, rule: InputRule) -> tuple[Any, Any]:
    """The new short and long side, with the rounding errors of detectron2's arithmetic."""
    stretched = rule.min_size / short * long
    shrink = np.where(stretched > rule.max_size, rule.max_size / stretched, 1.0)
    return np.floor(rule.min_size * shrink + 0.5), np.floor(stretched * shrink + 0.5)


@cache
def _rounded_down(rule: InputRule) -> np.ndarray:
    """Rows of short and long sides whose new side is exactly x.5, and which floats round down."""
    found = [np.zeros((2, 1), np.int64)]
    longest = min(rule.max_size, MAX_SIDE)
    ties = [(2 * rule.min_size, 2 * side + 1, side, 1) for side in range(rule.min_size, longest)]
    if rule.max_size <= MAX_SIDE:
        ties += [(2 * side + 1, 2 * rule.max_size, side, 0) for side in range(1, rule.min_size)]
    for short, long, side, axis in ties:
        ratio = np.array([[short], [long]]) // np.gcd(short, long)
        sizes = ratio * np.arange(1, MAX_SIDE // ratio[1, 0] + 1)
        found.append(sizes[:, _sides_in_floats(sizes[0], sizes[1], rule)[axis] == side])
    return np.concatenate(found, 1)


def _resample(lines: Tensor, size: Any) -> Tensor:
    """One pass of Pillow's bilinear filter along the first of two axes."""
    old, new = size_tensor(lines.shape[0], torch.int64), size_tensor(size, torch.int64)
    # All positions are counted in 1 / (2 * new) of a source pixel, which makes them integers.
    reach = 2 * torch.maximum(old, new)
    centres = (2 * torch.arange(size) + 1) * old
    taps = fresh_size((2 * torch.sym_max(lines.shape[0], size) + size - 1) // size, low=2)
    sources = _floor_divide(centres - reach + new, 2 * new)[:, None] + torch.arange(taps)
    heights = (reach - ((2 * sources + 1) * new - centres[:, None]).abs()).clamp(min=0)
    heights = heights * ((sources >= 0) & (sources < old))
    total, scaled = heights.sum(1, keepdim=True), heights * _HALF_PRECISION
    high = _floor_divide(scaled, total)
    low = _floor_divide((scaled - high * total) * (2 * _HALF_PRECISION) + total, 2 * total)

    sources = torch.minimum(sources.clamp(min=0), old - 1)
    pixels = lines.index_select(0, sources.flatten()).reshape(size, taps, lines.shape[1]).float()
    # Scaling by a power of two is exact, and cheaper on the weights than on the sums.
    coarse, fine = (
        torch.bmm(part[:, None] * _UNIT, pixels) for part in (high.float(), low.float())
    )
    return fine.floor_().mul_(_UNIT).add_(coarse).add_(0.5).floor_()[:, 0]


class Resize(nn.Module):
    """H x W x 3 RGB bytes to the 3 x h x w floats that `DefaultPredictor` gives the model."""

    def __init__(self, rule: InputRule) -> None:
        super().__init__()
        self.rule = rule
        if rule.min_size and not rule.fixed_size:
            self.register_buffer("rounded_down", torch.from_numpy(_rounded_down(rule)).int())

    def new_size(self, height: Any, width: Any) -> tuple[Any, Any]:
        rule = self.rule
        if rule.fixed_size or not rule.min_size:
            return rule.fixed_size or (height, width)
        if isinstance(height, int) and isinstance(width, int):
            exact = _sides_in_floats(min(height, width), max(height, width), rule)
            sides = [max(1, int(side)) for side in exact]
            return (sides[0], sides[1]) if height < width else (sides[1], sides[0])

        sides = torch.stack([size_tensor(height, torch.int64), size_tensor(width, torch.int64)])
        short, long = sides.amin(0), sides.amax(0)
        longest = min(rule.max_size, MAX_SIDE - 1)
        capped = rule.min_size * long - longest * short > 0
        target = torch.where(capped, longest, rule.min_size)
        fixed = torch.where(capped, long, short)
        new = _floor_divide(2 * target * sides + fixed, 2 * fixed)
        listed = (self.rounded_down[0] == short) & (self.rounded_down[1] == long)
        new = (new - listed.long().sum() * (sides != fixed)).clamp(min=1)
        return fresh_size(new[0], 1, longest), fresh_size(new[1], 1, longest)

    def forward(self, image: Tensor, size: tuple[Any, Any]) -> Tensor:
        height, width = size
        old_height = image.shape[0]
        if isinstance(old_height, int):
            image = image.float()  # TensorRT takes bytes only as the input of a cast
        if self.rule.min_size or self.rule.fixed_size:
            columns = _resample(image.transpose(0, 1).flatten(1), width)
            rows = columns.reshape(width, old_height, 3).permute(1, 2, 0).flatten(1)
            planes = _resample(rows, height).reshape(height, 3, width).transpose(0, 1)
        else:
            planes = image.index_select(0, torch.arange(height)).index_select(
                1, torch.arange(width)
            )
            planes = planes.float().permute(2, 0, 1)
        channels = [2, 1, 0] if self.rule.channel_order == "BGR" else [0, 1, 2]
        return planes.index_select(0, torch.tensor(channels))
