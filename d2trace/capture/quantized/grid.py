"""The values that a quantized tensor can take."""

from typing import Any

import torch
from torch import Tensor, nn

from d2trace.errors import InputError

_RANGES = {torch.quint8: (0, 255), torch.qint8: (-128, 127)}


class Grid(nn.Module):
    """Rounds to `scale * (n - zero)`, for n from `low` to `high`; along `axis`, if there is one."""

    def __init__(self, scale: Any, zero: Any, low: int, high: int, axis: int | None = None) -> None:
        super().__init__()
        if not any(least <= low < high <= most for least, most in _RANGES.values()):
            raise unsupported(f"integers from {low} to {high} do not fit in 8 bits")
        self.low, self.high, self.axis = int(low), int(high), axis
        scale, zero = (torch.as_tensor(value).detach().cpu() for value in (scale, zero))
        if zero.is_floating_point() and not torch.equal(zero, zero.round()):
            raise unsupported("a zero point is not a whole number")
        if axis is None:
            self.scale, self.zero = float(scale.float()), int(zero)
        else:
            self.register_buffer("scale", scale.float().clone())
            self.register_buffer("zero", zero.int().clone())

    @classmethod
    def filling(cls, dtype: torch.dtype, scale: Any, zero: Any, axis: int | None = None) -> "Grid":
        """The grid of one of torch's quantized types."""
        if dtype not in _RANGES:
            raise unsupported(f"{dtype} is not an 8-bit type")
        return cls(scale, zero, *_RANGES[dtype], axis)

    @classmethod
    def of(cls, tensor: Tensor) -> "Grid":
        if tensor.qscheme() == torch.per_tensor_affine:
            return cls.filling(tensor.dtype, tensor.q_scale(), tensor.q_zero_point())
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return cls.filling(tensor.dtype, scales, zeros, tensor.q_per_channel_axis())

    def forward(self, x: Tensor) -> Tensor:
        ends = self.low, self.high
        if self.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero, *ends)
        return torch.fake_quantize_per_channel_affine(x, self.scale, self.zero, self.axis, *ends)


def unsupported(cause: str) -> InputError:
    return InputError(
        f"this kind of quantization cannot be exported: {cause}\n"
        "  Leave that layer in float, or give it static int8 scales, as d2trace.prepare_qat does."
    )
