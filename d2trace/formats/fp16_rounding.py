"""Rounding to fp16, spelt in fp32 arithmetic.

On a CPU, ONNX Runtime and OpenVINO compute fp16 layers in fp32, and drop the casts between them.
They cannot drop these steps. Every factor is a power of two, so fusing them changes no bit.
"""

from collections.abc import Callable
from typing import Any

_SMALLEST_NORMAL, _SMALLEST_STEP = 2.0**-14, 2.0**-24
_OVERFLOW = 65520.0  # the least that rounds to infinity
_SPARE_BITS = 13  # of fp32's significand


def rounded(call: Callable[..., Any], values: Any) -> Any:
    """`call` writes an operator by its ONNX name, and takes floats for fp32 constants."""
    size = call("Abs", values)
    # Veltkamp's splitting: the sum has no room for the spare bits.
    spread = call("Add", call("Mul", values, 2.0**_SPARE_BITS), values)
    normal = call("Sub", spread, call("Sub", spread, values))
    small = call("Mul", call("Round", call("Mul", values, 1 / _SMALLEST_STEP)), _SMALLEST_STEP)
    finite = call("Where", call("Less", size, _SMALLEST_NORMAL), small, normal)
    return call("Where", call("Less", size, _OVERFLOW), finite, call("Mul", values, float("inf")))
