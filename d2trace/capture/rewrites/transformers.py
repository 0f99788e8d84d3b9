"""Windows and position embeddings of ViT, MViT and Swin, for any image size."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from d2trace.capture.graph.shapes import fresh_size, round_up, size_tensor
from d2trace.capture.rewrites.registry import rewrite

_UTILS = "detectron2.modeling.backbone.utils:"
_SWIN = "detectron2.modeling.backbone.swin:"


def _pad_to(x: Tensor, height: Any, width: Any) -> Tensor:
    return F.pad(x, (0, 0, 0, width - x.shape[2], 0, height - x.shape[1]))


def _to_windows(x: Tensor, side: int) -> Tensor:
    batch, height, width, channels = x.shape
    down, across = height // side, width // side
    tiles = x.reshape(batch, down, side, across, side, channels).transpose(2, 3)
    return tiles.reshape(batch * down * across, side, side, channels)


def _from_windows(windows: Tensor, side: int, height: Any, width: Any) -> Tensor:
    down, across, channels = height // side, width // side, windows.shape[-1]
    batch = windows.shape[0] // (down * across)
    tiles = windows.reshape(batch, down, across, side, side, channels).transpose(2, 3)
    return tiles.reshape(batch, height, width, channels)


def _take(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return x.index_select(1, rows).index_select(2, columns)


def _rolled(count: Any, shift: Any, period: Any) -> Tensor:
    index = torch.arange(count) + shift
    return torch.where(index >= period, index - period, index)


@rewrite(_UTILS + "window_partition")
def partition(x: Tensor, window_size: int) -> tuple[Tensor, tuple[Any, Any]]:
    padded = round_up(x.shape[1], window_size), round_up(x.shape[2], window_size)
    return _to_windows(_pad_to(x, *padded), window_size), padded


@rewrite(_UTILS + "window_unpartition")
def unpartition(windows: Tensor, window_size: int, pad_hw: Any, hw: Any) -> Tensor:
    x = _from_windows(windows, window_size, *pad_hw)
    return _take(x, torch.arange(hw[0]), torch.arange(hw[1]))


@rewrite(_UTILS + "get_abs_pos")
def absolute_positions(abs_pos: Tensor, has_cls_token: bool, hw: Any) -> Tensor:
    table = abs_pos[0, int(has_cls_token) :]
    side = math.isqrt(table.shape[0])
    grid = table.t().reshape(1, -1, side, side)
    return F.interpolate(grid, tuple(hw), mode="bicubic", align_corners=False).permute(0, 2, 3, 1)


@rewrite(_UTILS + "get_rel_pos")
def relative_positions(q_size: Any, k_size: Any, rel_pos: Tensor) -> Tensor:
    distances = fresh_size(2 * torch.sym_max(q_size, k_size) - 1, low=1)
    stretched = F.interpolate(
        rel_pos.t()[None, :, None], (1, distances), mode="bilinear", align_corners=False
    )
    queries, keys = size_tensor(q_size), size_tensor(k_size)
    query_step, key_step = (keys / queries).clamp(min=1), (queries / keys).clamp(min=1)
    offsets = torch.arange(q_size)[:, None] * query_step - torch.arange(k_size) * key_step
    return stretched[0, :, 0].t()[(offsets + (keys - 1) * key_step).long()]


@rewrite(_SWIN + "BasicLayer.forward")
def swin_stage(self: Any, x: Tensor, H: Any, W: Any) -> tuple[Any, ...]:
    side = self.window_size
    padded = round_up(H, side), round_up(W, side)

    def bands(length: Any) -> Tensor:
        index = torch.arange(length)
        return (index >= length - side).float() + (index >= length - self.shift_size).float()

    # Tokens that the cyclic shift brings together from opposite edges must not see each other.
    region = bands(padded[0])[:, None] * 3 + bands(padded[1])
    region = _to_windows(region[None, :, :, None], side).flatten(1)
    mask = (region[:, None] != region[:, :, None]).float() * -100
    for block in self.blocks:
        block.H, block.W, block.padded_size = H, W, padded
        x = block(x, mask)
    if self.downsample is None:
        return x, H, W, x, H, W
    return x, H, W, self.downsample(x, H, W), (H + 1) // 2, (W + 1) // 2


@rewrite(_SWIN + "SwinTransformerBlock.forward")
def swin_block(self: Any, x: Tensor, mask_matrix: Tensor) -> Tensor:
    side, shift, size = self.window_size, self.shift_size, (self.H, self.W)
    padded = getattr(self, "padded_size", None) or [round_up(length, side) for length in size]
    grid = _pad_to(self.norm1(x).reshape(x.shape[0], *size, x.shape[2]), *padded)
    if shift:
        grid = _take(grid, *(_rolled(length, shift, length) for length in padded))
    windows = self.attn(_to_windows(grid, side).flatten(1, 2), mask=mask_matrix if shift else None)
    grid = _from_windows(windows, side, *padded)
    grid = _take(grid, *(_rolled(n, length - shift, length) for n, length in zip(size, padded)))
    x = x + grid.flatten(1, 2)
    return x + self.mlp(self.norm2(x))
