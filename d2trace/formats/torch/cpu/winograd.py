"""Winograd convolutions for a loaded torch graph on a CPU.

This runs at load time and is not stored: it loops over as many pieces as each input needs.
"""

import mmap
from functools import cache

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from d2trace.capture.graph.editing import absorb_relu
from d2trace.capture.graph.program import arguments_of
from d2trace.formats.passes import winograd
from d2trace.kernels.winograd import SPAN, TILE, tiles_of, transforms
from d2trace.settings import ExportSettings
from d2trace.tracing.torch_private import onednn

_POINTS = SPAN**2
_PIECE = 128  # tiles at a time; always as many, since the filters are packed for one shape


@cache
def _sparse_transform(which: str) -> tuple[Tensor, Tensor, Tensor]:
    """Both axes of every tile in a piece, as the rows, offsets and weights of `embedding_bag`."""
    one_axis = torch.from_numpy(getattr(transforms(TILE), which))
    matrix = torch.kron(one_axis, one_axis)
    used = matrix.abs() > 1e-9
    rows = torch.arange(_PIECE)[:, None] * _POINTS + used.nonzero()[:, 1]
    counts = used.sum(1).repeat(_PIECE)
    return rows.flatten(), counts.cumsum(0) - counts, matrix[used].repeat(_PIECE)


def _transform(which: str, rows: Tensor) -> Tensor:
    read, offsets, weights = _sparse_transform(which)
    return F.embedding_bag(read, rows, offsets, mode="sum", per_sample_weights=weights)


def _tiles(count: int, height: int, width: int) -> Tensor:
    """The pixels that each tile reads, in whole pieces. Padding is the pixel after the last."""
    read = tiles_of(count, height, width)
    return F.pad(read, (0, 0, 0, 0, 0, -len(read) % _PIECE), value=count * height * width)


class WinogradConv(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[int, Tensor] = {}  # by thread count

    def _filters(self, weight: Tensor) -> Tensor:
        if (threads := torch.get_num_threads()) not in self._packed:
            channels, taps = weight.shape[1], weight.permute(2, 3, 0, 1).reshape(9, -1)
            # Off the heap, where each layer would leave a hole just too small for the next.
            scratch = mmap.mmap(-1, _POINTS * taps[0].nbytes)
            filters = torch.frombuffer(scratch, dtype=taps.dtype).view(_POINTS, -1)
            torch.mm(torch.from_numpy(transforms(TILE).filters), taps, out=filters)
            self._packed[threads] = onednn.pack_pointwise(
                filters.view(-1, channels, 1, 1), _POINTS, [1, _POINTS * channels, _PIECE, 1]
            )
        return self._packed[threads]

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
        (count, channels, height, width), made = x.shape, len(weight)
        if (outside := count * height * width) < _PIECE * TILE**2:
            result = F.conv2d(x, weight, bias, padding=1)
            return result.relu_() if relu else result
        pixels = x.permute(0, 2, 3, 1).contiguous().view(-1, channels)
        filters = self._filters(weight)
        # NumPy asks for huge pages, which makes first touching a large map five times as fast.
        result = torch.from_numpy(np.empty((outside + 1, made), np.float32))
        for read in _tiles(count, height, width).split(_PIECE):
            tiles = pixels.index_select(0, read.flatten().clamp(max=outside - 1))
            tiles.index_fill_(0, (read.flatten() == outside).nonzero()[:, 0], 0)
            tiles = _transform("inputs", tiles).view(1, _PIECE, 1, -1).permute(0, 3, 1, 2)
            tiles = onednn.convolution(tiles, filters, groups=_POINTS).permute(0, 2, 3, 1)
            tiles = _transform("outputs", tiles.reshape(-1, made))
            tiles = tiles if bias is None else tiles.add_(bias)
            result.index_copy_(0, read[:, 1:-1, 1:-1].flatten(), tiles.relu_() if relu else tiles)
        result = result[:outside].view(count, height, width, made).permute(0, 3, 1, 2)
        # What follows was traced for the layout that the plain convolution gives.
        return result.contiguous() if weight.is_contiguous() and x.is_contiguous() else result


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    nodes = winograd.candidates(module) if onednn.has_onednn() else []
    for node in nodes:
        call = arguments_of(node)
        name = f"winograd_{call['weight'].name}"
        if not hasattr(module, name):
            module.add_module(name, WinogradConv())
        node.op, node.target, node.kwargs = "call_module", name, {"relu": absorb_relu(node)}
        node.args = call["input"], call["weight"], call["bias"]
    return bool(nodes)
