"""Winograd's minimal filtering for 3x3 convolutions, forward and backward.

A tile of m x m outputs is A [(G g) * (B d)] for a filter g and the (m + 2) x (m + 2) inputs d.
That takes (m + 2)^2 products instead of 9 m^2: a quarter as many for m = 4, a fifth for m = 6.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LEAST_CHANNELS = 128  # with fewer, the transforms cost more than the products they save
TILE, SPAN = 4, 6  # in torch, tiles of 6 lose in the transforms what they gain in the products
# Any distinct points are exact. These keep the rounding error low.
_POINTS = {
    4: (0, 0.75, -0.75, 1.5, -1.5),
    5: (0.25, -0.25, 0.75, -0.75, 1.75, -1.75),
    6: (0, 0.5, -0.5, 1, -1, 2, -2),
    7: (0.25, -0.25, 0.625, -0.625, 1.125, -1.125, 2.25, -2.25),
}
_PIECE = 160  # tiles at a time, so that their scratch stays in the cache
_LEAST_TILES = 100  # with fewer, transforming the filters costs more than is saved


class Transforms(NamedTuple):
    """B and A for one axis, and G for both at once."""

    inputs: np.ndarray
    filters: np.ndarray
    outputs: np.ndarray


def along_one_axis(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """B, G and A by Toom-Cook: evaluate at the points and at infinity, multiply, interpolate."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    # The product of the other points' factors: few digits each, which bf16 holds for tiles of 4.
    others = [np.delete(_POINTS[tile], index) for index in range(tile + 1)]
    inputs = np.array([np.poly(_POINTS[tile])[::-1]] * (tile + 2))
    inputs[:-1] = [[*np.poly(points)[::-1], 0] for points in others]
    scale = np.diag(inputs @ evaluation(tile + 2).T)[:, None]
    return inputs, evaluation(3) / scale, evaluation(tile).T


@cache
def transforms(tile: int, dtype: type = np.float32) -> Transforms:
    inputs, filters, outputs = along_one_axis(tile)
    matrices = inputs, np.kron(filters, filters), outputs
    return Transforms(*(np.ascontiguousarray(matrix, dtype) for matrix in matrices))


def tiles_of(count: int, height: int, width: int) -> Tensor:
    """The pixels that each tile reads. Padding is the pixel after the last."""
    steps = torch.arange(SPAN) - 1
    y = (torch.arange(0, height, TILE)[:, None] + steps)[:, None, :, None]
    x = (torch.arange(0, width, TILE)[:, None] + steps)[None, :, None, :]
    read = (torch.arange(count).view(-1, 1, 1, 1, 1) * height + y) * width + x
    is_outside = (y < 0) | (y >= height) | (x < 0) | (x >= width)
    return read.masked_fill_(is_outside, count * height * width).flatten(0, 2)


def gains(x: Tensor, weight: Tensor) -> bool:
    """For a convolution that keeps its input's size. On a GPU, cuDNN makes this choice itself."""
    is_wide = weight.shape[2:] == (3, 3) and min(weight.shape[:2]) >= LEAST_CHANNELS
    is_large = x[:, 0].numel() >= _LEAST_TILES * TILE**2
    return is_wide and is_large and x.is_cpu and x.dtype in (torch.float32, torch.float64)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    into, to_filters, out_of = _matrices(x.dtype)
    filters = (to_filters @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(SPAN**2, x.shape[1], -1)
    pixels, (result, rows) = rows_of(x), _blank(x, len(weight))
    for read, inner in _pieces(x):
        tiles = _times(out_of, torch.bmm(_times(into, _gather(pixels, read)), filters))
        tiles = tiles if bias is None else tiles.add_(bias)
        rows.index_copy_(0, inner.flatten(), (tiles.relu_() if relu else tiles).flatten(0, 1))
    return result


def backward(
    gradient: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The input's gradient is a convolution with the mirrored filters, and the weight's is the
    adjoint of that one, so both use the same transformed tiles of `gradient`."""
    into, to_filters, out_of = _matrices(x.dtype)
    shape = SPAN**2, *weight.shape[:2]
    mirrored = to_filters.flip(1)
    filters = (mirrored @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(shape)
    sums = torch.zeros_like(filters)
    given, pixels, (of_x, rows) = rows_of(gradient), rows_of(x), _blank(x, x.shape[1])
    for read, inner in _pieces(x):
        tiles = _times(into, _gather(given, read))
        if for_x:
            made = _times(out_of, torch.bmm(tiles, filters))
            rows.index_copy_(0, inner.flatten(), made.flatten(0, 1))
        if for_weight:
            sums.baddbmm_(tiles.transpose(1, 2), _times(out_of.T, _gather(pixels, inner)))
    of_weight = (mirrored.T @ sums.flatten(1)).view(3, 3, *shape[1:]).permute(2, 3, 0, 1)
    return of_x if for_x else None, of_weight if for_weight else None


def rows_of(maps: Tensor) -> Tensor:
    """One row for each pixel. Of maps with channels last, this is a view."""
    return maps.permute(0, 2, 3, 1).contiguous().view(-1, maps.shape[1])


@cache
def _matrices(dtype: torch.dtype) -> list[Tensor]:
    into, filters, out_of = transforms(TILE, np.float64)
    both_axes = np.kron(into, into), filters, np.kron(out_of, out_of)
    return [torch.from_numpy(matrix).to(dtype) for matrix in both_axes]


def _pieces(x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The pixels that some tiles read, and those that they write, with a column for each tile."""
    tiles = tiles_of(len(x), *x.shape[2:])
    for read in tiles.tensor_split(-(-len(tiles) // _PIECE)):
        yield read.flatten(1).T, read[:, 1:-1, 1:-1].flatten(1).T


def _gather(pixels: Tensor, read: Tensor) -> Tensor:
    flat = read.flatten()
    tiles = pixels.index_select(0, flat.clamp(max=len(pixels) - 1))
    return tiles.index_fill_(0, (flat == len(pixels)).nonzero()[:, 0], 0).view(*read.shape, -1)


def _times(matrix: Tensor, tiles: Tensor) -> Tensor:
    return (matrix @ tiles.flatten(1)).view(-1, *tiles.shape[1:])


def _blank(like: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    """Maps, and their rows with one more, which takes what tiles write outside the maps."""
    count, _, height, width = like.shape
    rows = like.new_empty(count * height * width + 1, channels)
    return rows[:-1].view(count, height, width, channels).permute(0, 3, 1, 2).detach(), rows
