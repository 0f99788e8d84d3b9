"""Rewrites RoiAlign as matrix products over whole pixels, in standard operators.

ONNX Runtime's kernel works out one channel of one sample at a time. Here each box is a matrix of
weights, bins by pixels, times the pixels under it. A loop takes a few boxes of like size at a time.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from d2trace.formats.onnx.writer import Writer, attributes_of, each_call, known_size
from d2trace.settings import ExportSettings

_LEAST_CHANNELS = 128  # with fewer, the weights cost as much as the stock kernel
_MOST_VALUES = 256 * 14 * 14  # for each box; the loop holds its whole result twice
_MOST_BOXES, _MOST_PIXELS = 12, 16384  # at a time
_FLOAT, _INT = {"to": ir.DataType.FLOAT}, {"to": ir.DataType.INT64}


class _Axis(NamedTuple):
    """For each box, the pixels `first` up to `first + extent`. `weights` has a row of bins for
    each pixel, and a box's rows begin at `start`."""

    first: Value
    extent: Value
    start: Value
    weights: Value


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    changed = False
    for write, node in each_call(model, "pooling", "RoiAlign"):
        options, channels = attributes_of(node), known_size(node.outputs[0], 1)
        values = channels * options["output_height"] * options["output_width"]
        if channels >= _LEAST_CHANNELS and values <= _MOST_VALUES:
            _pool(write, node, options, channels)
            changed = True
    return changed


def _axis(write: Writer, low: Value, high: Value, length: Value, bins: int, options: Any) -> _Axis:
    """`low` and `high` are boxes x 1 x 1."""
    size = write("Sub", high, low)
    if options["coordinate_transformation_mode"] != "half_pixel":
        size = write("Max", size, 1.0)
    step = write("Div", size, float(bins))
    samples = write("Ceil", step)
    if options["sampling_ratio"] > 0:
        samples = write("Expand", float(options["sampling_ratio"]), write("Shape", step))
    divisor = write("Max", samples, 1.0)
    sample = write("Range", 0.0, write("ReduceMax", divisor, keepdims=0), 1.0)
    sample = write("Reshape", sample, [-1, 1])
    centre = write("Add", write("Min", sample, write("Sub", divisor, 1.0)), 0.5)
    at = write("Add", low, write("Mul", step, np.arange(bins, dtype=np.float32)))
    at = write("Add", at, write("Div", write("Mul", centre, step), divisor))
    end = write("Cast", length, **_FLOAT)
    used = write("Equal", at, write("Clip", at, -1.0, end))
    share = write("Cast", write("And", used, write("Less", sample, samples)), **_FLOAT)
    share = write("Div", share, divisor)

    at = write("Clip", at, 0.0, write("Sub", end, 1.0))
    below, above = write("Floor", at), write("Ceil", at)
    first = write("ReduceMin", below, [1, 2])
    place = write("Cast", write("Sub", write("Concat", below, above, axis=1), first), **_INT)
    upper = write("Mul", share, write("Sub", at, below))
    parts = write("Concat", write("Sub", share, upper), upper, axis=1)
    count = write("Cast", write("Sub", write("ReduceMax", above, [1, 2]), first), **_INT)
    count = write("Add", write("Reshape", count, [-1, 1]), 1)
    # Each box's rows end in one of zeros.
    ends = write("CumSum", write("Add", count, 1), 0)
    start = write("Sub", ends, write("Add", count, 1))
    place = write("Add", place, write("Unsqueeze", start, [2]))
    blank = write("ConstantOfShape", write("Concat", write("Gather", ends, -1), [bins], axis=0))
    place, parts = (write("Reshape", value, [-1, bins]) for value in (place, parts))
    weights = write("ScatterElements", blank, place, parts, axis=0, reduction="add")
    return _Axis(write("Cast", write("Reshape", first, [-1, 1]), **_INT), count, start, weights)


def _pool(write: Writer, node: ir.Node, options: Any, channels: int) -> None:
    features, boxes, images = node.inputs
    bins = options["output_height"], options["output_width"]
    height, width = (write("Gather", write("Shape", features), axis) for axis in (2, 3))
    pixels = write("Reshape", write("Transpose", features, perm=[0, 2, 3, 1]), [-1, channels])
    # One more box, of no size, so that nothing is ever empty.
    number = write("Shape", images)
    boxes = write("Concat", boxes, np.zeros((1, 4)), axis=0)
    images = write("Reshape", write("Concat", images, [0], axis=0), [-1, 1])
    edges = write("Mul", write("Reshape", boxes, [-1, 4, 1, 1]), options["spatial_scale"])
    if options["coordinate_transformation_mode"] == "half_pixel":
        edges = write("Sub", edges, 0.5)
    x0, y0, x1, y1 = (write("Gather", edges, side, axis=1) for side in range(4))
    y = _axis(write, y0, y1, height, bins[0], options)
    x = _axis(write, x0, x1, width, bins[1], options)
    corner = write("Mul", write("Add", write("Mul", images, height), y.first), width)
    area = write("Mul", y.extent, x.extent)
    facts = [area, write("Add", corner, x.first), y.extent, x.extent, y.start, x.start]

    total = write("Add", number, 1)
    order = write.node("TopK", write("Reshape", area, [-1]), total, results=2, largest=0).outputs[1]
    each = write("Clip", write("Div", _MOST_PIXELS, write("ReduceMax", area, keepdims=0)), 1)
    each = write("Min", each, _MOST_BOXES, write("Squeeze", total))
    rounds = write("Add", write("Div", write("Squeeze", number), each), 1)
    turn = write("Min", write("Range", 0, write("Mul", rounds, each), 1), number)
    turn = write("Reshape", turn, write("Concat", [-1], write("Unsqueeze", each, [0]), axis=0))
    facts_in_turn = write("Gather", write("Concat", *facts, axis=1), write("Gather", order, turn))

    (result,) = node.outputs
    name = f"{order.name}_loop"
    body = _loop_body(name, facts_in_turn, pixels, width, y.weights, x.weights, bins)
    (pooled,) = write.node("Loop", rounds, write.constant(True), body=body).outputs
    pooled = write("Reshape", pooled, [-1, channels, *bins])
    places = write("Range", 0, write("Squeeze", total), 1)
    places = write("Slice", write("ScatterElements", places, order, places), [0], number)
    write.replace(result, "Gather", pooled, places)


def _loop_body(
    name: str,
    facts: Value,
    pixels: Value,
    width: Value,
    down: Value,
    across: Value,
    bins: tuple[int, int],
) -> ir.Graph:
    turn = ir.val(f"{name}_turn", ir.DataType.INT64, [])
    going = ir.val(f"{name}_going", ir.DataType.BOOL, [])
    write = Writer(body := ir.Graph([turn, going], [], nodes=[], name=name), name)
    facts = write("Gather", facts, turn)
    area, corner, tall, wide, y_start, x_start = (
        write("Gather", facts, [column], axis=1) for column in range(6)
    )
    # A box with fewer pixels than the largest reads its last row again, with weights of zero.
    step = write("Range", 0, write("ReduceMax", area, keepdims=0), 1)
    y = write("Div", step, wide)
    x = write("Sub", step, write("Mul", y, wide))
    read = write("Mul", write("Min", y, write("Sub", tall, 1)), width)
    under = write("Gather", pixels, write("Add", write("Add", read, x), corner))
    y = write("Gather", down, write("Add", write("Min", y, tall), y_start))
    x = write("Gather", across, write("Add", x, x_start))
    y, x = (write("Transpose", weights, perm=[0, 2, 1]) for weights in (y, x))
    weights = write("Mul", write("Unsqueeze", y, [2]), write("Unsqueeze", x, [1]))
    weights = write("Reshape", weights, [0, bins[0] * bins[1], -1])
    # The runtime folds these into the product, which then comes out channels first.
    pooled = write("MatMul", *(write("Transpose", one, perm=[0, 2, 1]) for one in (under, weights)))
    again = write("Identity", going)
    again.type, again.shape = going.type, going.shape
    pooled.dtype, pooled.shape = ir.DataType.FLOAT, ir.Shape([None] * 3)
    body.outputs.extend([again, pooled])
    return body
