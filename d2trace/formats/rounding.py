"""Rounding to fp16 and bf16, spelt in fp32 arithmetic.

On a CPU that lacks the type, ONNX Runtime and OpenVINO compute such layers in fp32, and drop the
casts between them. They cannot drop these steps. Every factor is a power of two, so fusing them
changes no bit. `call` writes an operator by its ONNX name, and takes floats for fp32 constants.
"""

from collections.abc import Callable
from typing import Any

_SMALLEST_NORMAL, _SMALLEST_STEP = 2.0**-14, 2.0**-24
_OVERFLOW = 65520.0  # the least that rounds to infinity
_LARGEST_SPLIT = 2.0**110  # beyond it the splitting overflows


def to_fp16(call: Callable[..., Any], values: Any) -> Any:
    size, normal = call("Abs", values), _without_bits(call, values, 13)
    small = call("Mul", call("Round", call("Mul", values, 1 / _SMALLEST_STEP)), _SMALLEST_STEP)
    finite = call("Where", call("Less", size, _SMALLEST_NORMAL), small, normal)
    return call("Where", call("Less", size, _OVERFLOW), finite, call("Mul", values, float("inf")))


def to_bf16(call: Callable[..., Any], values: Any) -> Any:
    can_split = call("Less", call("Abs", values), _LARGEST_SPLIT)
    return call("Where", can_split, _without_bits(call, values, 16), values)


def _without_bits(call: Callable[..., Any], values: Any, bits: int) -> Any:
    """Veltkamp's splitting: the sum has no room for the significand's last `bits`."""
    spread = call("Add", call("Mul", values, 2.0**bits), values)
    return call("Sub", spread, call("Sub", spread, values))
