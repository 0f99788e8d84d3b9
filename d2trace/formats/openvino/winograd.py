"""The Winograd pass over ONNX, in the operators that OpenVINO runs fastest."""

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from d2trace.formats.onnx.winograd import Tuning, rewrite
from d2trace.formats.onnx.writer import Writer, known_size
from d2trace.settings import ExportSettings


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    return rewrite(model, Tuning(_channels_last, _filters, gathers_zeros=True, turns_tables=True))


def _channels_last(write: Writer, source: Value, sizes: Value, channels: int) -> Value:
    if known_size(source, 0) == 1:
        # With the 1 in the channels' place, its channels-last memory is merely copied.
        return write("Transpose", source, perm=[2, 0, 3, 1])
    # It transposes three axes several times faster than four.
    area = write("ReduceProd", write("Gather", sizes, [1, 2]))
    shape = write("Concat", write("Gather", sizes, [0]), [channels], area, axis=0)
    return write("Transpose", write("Reshape", source, shape, allowzero=1), perm=[0, 2, 1])


def _filters(write: Writer, matrix: np.ndarray, weight: Value, one: Value) -> Value:
    """The 1 goes into the weight, since it would keep two more copies of a constant operand. The
    weight is stored in the order that the products read, or each of them would transpose it."""
    made, channels = weight.shape[:2]
    taps = weight.const_value.numpy().transpose(2, 3, 1, 0).reshape(9, -1)
    return write("Reshape", write("MatMul", matrix, write("Mul", taps, one)), [-1, channels, made])
