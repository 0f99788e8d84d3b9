"""For gradients that are zero at most pixels: the other pixels, and what a layer read for them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from d2trace.kernels.winograd import rows_of

_MOST_ROWS = 1 / 5  # of all pixels; with more, gathering them costs more than it saves


def used_rows(gradients: Sequence[Tensor]) -> Tensor | None:
    """The pixels at which one of `gradients` is not zero, if they are few."""
    sizes = torch.stack([torch.linalg.vector_norm(rows_of(one), 1, dim=1) for one in gradients])
    rows = sizes.sum(0).nonzero()[:, 0]
    return rows if len(rows) <= _MOST_ROWS * sizes.shape[1] else None


class Patches:
    """`values` has a row for each of `rows`: the pixels of `x` under a filter centred on it."""

    def __init__(self, x: Tensor, rows: Tensor, size: Sequence[int], gaps: Sequence[int]) -> None:
        _, channels, height, width = self._shape = x.shape
        down, across = (
            torch.arange(taps, device=x.device) * gap - gap * (taps - 1) // 2
            for taps, gap in zip(size, gaps)
        )
        at, down = rows[:, None, None], down[:, None]
        y, column = at // width % height + down, at % width + across
        self._outside = ((y < 0) | (y >= height) | (column < 0) | (column >= width)).view(-1, 1)
        self._read = (at + down * width + across).flatten().masked_fill_(self._outside[:, 0], 0)
        values = rows_of(x)[self._read].masked_fill_(self._outside, 0)
        self.values = values.view(len(rows), size[0] * size[1] * channels)

    def spread(self, gradient: Tensor) -> Tensor:
        """From the gradient of `values` to that of `x`."""
        count, channels, height, width = self._shape
        shares = gradient.reshape(-1, channels).masked_fill(self._outside, 0)
        rows = gradient.new_zeros(count * height * width, channels).index_add_(
            0, self._read, shares
        )
        return rows.view(count, height, width, channels).permute(0, 3, 1, 2)
