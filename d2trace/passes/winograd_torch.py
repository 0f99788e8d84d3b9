"""Winograd convolutions for a loaded torch graph on a CPU.

This runs at load time and is not stored: it loops over as many pieces as each input needs.
"""

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from d2trace.passes import winograd
from d2trace.tracing.loading import has_nnpack, nnpack_convolution
from d2trace.tracing.program import arguments_of

_TILES_AT_A_TIME = 256
_LEAST_CHANNELS = 256  # torch's own convolution wins on narrower layers


class WinogradConv(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._filters: dict[int, Tensor] = {}

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        count, channels, height, width = x.shape
        plan = winograd.plan_for(count * height * width, channels)
        if plan is None:
            return F.conv2d(x, weight, bias, padding=1)
        tile = plan.tile if min(height, width) > 32 else 4
        if tile > 4 and count == 1 and has_nnpack():
            # Faster still on large maps, even with the change of layout that it needs.
            return nnpack_convolution(x.contiguous(), weight.contiguous(), bias)
        span, made = tile + 2, weight.shape[0]
        into, of_filters, out_of = map(torch.from_numpy, winograd.transforms(tile))
        if tile not in self._filters:
            taps = weight.permute(2, 3, 1, 0).reshape(9, -1)
            self._filters[tile] = (of_filters @ taps).view(span * span, channels, made)

        pixels = x.permute(0, 2, 3, 1)
        result = x.new_empty(count, height, width, made)
        down, across = -(-height // tile), -(-width // tile)
        rows = min(down, max(1, _TILES_AT_A_TIME // across))
        images = max(1, _TILES_AT_A_TIME // (down * across))
        for first in range(0, count, images):
            for top in range(0, height, rows * tile):
                target = result[first : first + images, top : top + rows * tile]
                strip = pixels[first : first + images, max(top - 1, 0) : top + rows * tile + 1]
                above, high = int(top == 0), -(-target.shape[1] // tile) * tile
                below = high + 2 - above - strip.shape[1]
                strip = F.pad(strip, (0, 0, 1, across * tile + 1 - width, above, below))
                tiles = strip.unfold(1, span, tile).unfold(2, span, tile).permute(4, 5, 0, 1, 2, 3)
                y = into @ (into @ tiles.reshape(span, -1)).view(span, span, -1)
                y = torch.bmm(y.view(span * span, -1, channels), self._filters[tile])
                y = out_of @ (out_of @ y.view(span, -1)).view(tile, span, -1)
                y = y.view(tile, tile, *tiles.shape[2:5], made)
                y = y.permute(2, 3, 0, 4, 1, 5).reshape(-1, high, across * tile, made)
                y = y[:, : target.shape[1], :width]
                target.copy_(y) if bias is None else torch.add(y, bias, out=target)
        result = result.permute(0, 3, 1, 2)
        # What follows was traced for the layout that the plain convolution gives.
        return result.contiguous() if weight.is_contiguous() and x.is_contiguous() else result


def apply(module: fx.GraphModule) -> bool:
    nodes = winograd.candidates(module, _LEAST_CHANNELS)
    for node in nodes:
        call = arguments_of(node)
        name = f"winograd_{call['weight'].name}"
        if not hasattr(module, name):
            module.add_module(name, WinogradConv())
        node.op, node.target, node.kwargs = "call_module", name, {}
        node.args = call["input"], call["weight"], call["bias"]
    module.recompile()
    return bool(nodes)
