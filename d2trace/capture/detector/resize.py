"""detectron2's test-time resize in standard operators, equal to Pillow's bit for bit.

Runtimes disagree on antialiased resizing, and one grey level can move a score past the limit. So
this does Pillow's own fixed-point arithmetic. It needs neither 64-bit floats nor 64-bit integers,
which OpenVINO lacks.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from d2trace.capture.detector.pillow_order import installed_order
from d2trace.capture.graph.shapes import fresh_size, require, size_tensor
from d2trace.models.info import InputRule
from d2trace.settings import MAX_SIDE

_HALF_PRECISION = 2048  # Pillow's weights have 22 bits; each half sums exactly in float32
_UNIT = 1 / _HALF_PRECISION


def _floor_divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Exact even where a runtime divides integers as floats."""
    guess = (numerator.float() / denominator.float()).floor().long()
    rest = numerator - guess * denominator
    return guess + (rest >= denominator).long() - (rest < 0).long()


def _sides_in_floats(short: Any, long: Any, rule: InputRule) -> tuple[Any, Any]:
    """The new short and long side, with the rounding errors of detectron2's arithmetic."""
    scaled = rule.min_size / short * long
    shrink = np.where(scaled > rule.max_size, rule.max_size / scaled, 1.0)
    return np.floor(rule.min_size * shrink + 0.5), np.floor(scaled * shrink + 0.5)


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


def _regrouped(values: Tensor, *shape: Any) -> Tensor:
    require(values.numel() == math.prod(shape))
    return values.contiguous().view(shape)


def _as_pillow(image: Tensor, size: tuple[Any, Any]) -> Tensor:
    """Both passes, in Pillow's order: each rounds to bytes, so the order shows in the result."""
    (old_height, old_width, channels), (height, width) = image.shape, size
    sides = [old_height, old_width, height, width]
    if not all(isinstance(side, int) for side in sides):
        sides = [size_tensor(side, torch.int64) for side in sides]
    height_first = installed_order()(*sides)

    def either(then: Any, otherwise: Any) -> Any:
        if isinstance(height_first, bool):
            return then if height_first else otherwise
        choices = (size_tensor(side, torch.int64) for side in (then, otherwise))
        return fresh_size(torch.where(height_first, *choices), 1, MAX_SIDE)

    # Swapping an axis of length 1 moves nothing. So sizes alone decide whether the image is
    # transposed before and after the passes, and the graph needs no branch.
    along, across = either(old_height, old_width), either(old_width, old_height)
    first, second = either(height, width), either(width, height)
    moved, kept = either(1, old_width), either(old_width, 1)
    lines = _regrouped(image, old_height, moved, kept * channels).transpose(0, 1)
    lines = _resample(_regrouped(lines, along, across * channels), first)
    lines = _resample(lines.reshape(first, across, channels).permute(1, 2, 0).flatten(1), second)
    moved, kept = either(height, 1), either(1, width)
    planes = _regrouped(lines, second, channels * moved, kept).transpose(0, 1)
    return _regrouped(planes, channels, height, width)


def _as_pillow_with_alpha(image: Tensor, size: tuple[Any, Any]) -> Tensor:
    """Pillow takes the last of two or four channels for transparency, and weighs the others by it.

    An image that keeps its size is left alone, as if it were opaque.
    """
    change = sum(
        (size_tensor(old) - size_tensor(new)).abs()
        for old, new in zip(image.shape[:2], size, strict=True)
    )
    colours, alpha = image.float().split([image.shape[2] - 1, 1], 2)
    weighted = (colours * torch.where(change > 0, alpha, 255.0) / 255 + 0.5).floor()
    colours, alpha = _as_pillow(torch.cat([weighted, alpha], 2), size).split(colours.shape[2])
    weight = torch.where((change > 0) & (alpha > 0), alpha, 255.0)
    # The half keeps a whole quotient from falling just short, however a runtime divides.
    return torch.cat([((colours * 255 + 0.5) / weight).floor().clamp(max=255), alpha])


def stretched(values: Tensor, axis: int, new: Any) -> Tensor:
    """`F.interpolate`'s linear mode along one axis. Between equal values it gives that value."""
    old = size_tensor(values.shape[axis])
    places = ((torch.arange(new) + 0.5) * (old / size_tensor(new)) - 0.5).clamp(min=0)
    below, above = (
        values.index_select(axis, torch.minimum(places.floor() + step, old - 1).long()).float()
        for step in (0, 1)
    )
    share = (places - places.floor()).reshape(new, *[1] * (values.ndim - 1 - axis))
    return below + (above - below) * share


def _as_floats(image: Tensor, size: tuple[Any, Any]) -> Tensor:
    """Spelled out, since runtimes place the samples of a resize differently."""
    return stretched(stretched(image, 0, size[0]), 1, size[1]).permute(2, 0, 1)


class Resize(nn.Module):
    """H x W x C values, RGB if C is 3, to the C x h x w tensor that detectron2 gives the model."""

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
        rule = self.rule
        if not (rule.min_size or rule.fixed_size):
            for axis, side in enumerate(size):
                image = image.index_select(axis, torch.arange(side))
            planes = image.float().permute(2, 0, 1)
        elif rule.ranges or rule.channels > 4:
            planes = _as_floats(image, size)
        else:
            planes = (_as_pillow if rule.channels % 2 else _as_pillow_with_alpha)(image, size)
        if rule.channels == 3 and rule.channel_order == "BGR":
            planes = planes.index_select(0, torch.tensor([2, 1, 0]))
        return planes.contiguous().to(getattr(torch, rule.dtype))
