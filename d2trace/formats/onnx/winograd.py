"""Rewrites an ONNX graph's large 3x3 convolutions as Winograd tiles, in standard operators."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from d2trace.formats.onnx.export import source_of
from d2trace.formats.onnx.writer import Writer, attributes_of, known_size, only_reader
from d2trace.formats.passes import winograd
from d2trace.formats.passes.winograd import Plan
from d2trace.kernels.winograd import transforms
from d2trace.settings import ExportSettings

TILED = "d2trace.winograd"  # in the `meta` of each layer's result that was rewritten


class Tuning(NamedTuple):
    """What differs between runtimes.

    `channels_last` takes a map, its N, H and W, and its channel count, and puts its values in that
    order. `filters` takes the matrix G, the weight and a 1, and gives points x channels x made.
    With `gathers_zeros`, the row after a table's last reads as zeros. With `turns_tables`, a small
    map is transposed sooner as a table of two axes.
    """

    channels_last: Callable[[Writer, Value, Value, int], Value]
    filters: Callable[[Writer, np.ndarray, Value, Value], Value]
    gathers_zeros: bool = False
    turns_tables: bool = False


class _Rows(NamedTuple):
    """A map of `sizes` (N, H, W) as one row for each pixel, in pieces. `order` gives each pixel's
    row, unless they are in order already. A chain of layers only sorts its last result."""

    pieces: list[Value]
    order: Value | None
    sizes: Value
    channels: int

    def table(self, write: Writer, tuning: Tuning) -> tuple[Value, Value]:
        """All of them, and the number of a row of zeros, which stands for all of the padding."""
        zeros = [] if tuning.gathers_zeros else [np.zeros((1, self.channels))]
        is_whole = len(self.pieces) == 1 and not zeros
        table = self.pieces[0] if is_whole else write("Concat", *self.pieces, *zeros, axis=0)
        return table, write("Sub", write("Gather", write("Shape", table), 0), len(zeros))


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    return rewrite(model, Tuning(_channels_last, _filters))


def _channels_last(write: Writer, source: Value, _sizes: Value, _channels: int) -> Value:
    return write("Transpose", source, perm=[0, 2, 3, 1])


def _filters(write: Writer, matrix: np.ndarray, weight: Value, one: Value) -> Value:
    made, channels = weight.shape[:2]
    taps = write("Reshape", write("Transpose", weight, perm=[2, 3, 1, 0]), [9, -1])
    return write("Reshape", write("MatMul", write("Mul", matrix, one), taps), [-1, channels, made])


def rewrite(model: ir.Model, tuning: Tuning) -> bool:
    plans = winograd.plans(source_of(model))
    write = Writer(model.graph, "winograd")
    tiled: dict[Value, _Rows] = {}
    for node in [node for node in model.graph if node.op_type == "Conv"]:
        source, weight, *bias = (value for value in node.inputs if value is not None)
        (result,), write.before = node.outputs, node
        plan = plans.get(result.name)
        if not weight.is_initializer() or not (plan or source in tiled and is_predictor(node)):
            continue
        made, channels = weight.shape[:2]
        rows = tiled.get(source) or _as_rows(write, source, channels, tuning)
        if plan is None:
            taps = write("Reshape", write("Transpose", weight, perm=[2, 3, 1, 0]), [channels, made])
            pieces = [write("Gemm", piece, taps, *bias) for piece in rows.pieces]
            rows = rows._replace(pieces=pieces, channels=made)
        else:
            if relu := only_reader(result, "Relu"):
                (result,) = relu.outputs
            rows = _convolve(write, rows, weight, bias, relu is not None, plan, tuning)
        last = write("Gather", rows.table(write, tuning)[0], rows.order)
        if tuning.turns_tables and plan and plan.pieces == 1 and known_size(source, 0) == 1:
            shape = write("Concat", [1, made], write("Gather", rows.sizes, [1, 2]), axis=0)
            result = write.replace(result, "Reshape", write("Transpose", last), shape)
        else:
            last = write("Reshape", last, write("Concat", rows.sizes, [made], axis=0), allowzero=1)
            result = write.replace(result, "Transpose", last, perm=[0, 3, 1, 2])
        if plan is not None:
            tiled[result], result.meta[TILED] = rows, made
    return bool(tiled)


def is_predictor(conv: ir.Node) -> bool:
    """A 1x1 layer that narrows its input: cheaper to run on rows than to transpose for."""
    (made, channels, *kernel), given = conv.inputs[1].shape, attributes_of(conv)
    plain = {given.get("group", 1), *given.get("strides", []), *kernel} == {1}
    return plain and not any(given.get("pads", [])) and made * 2 <= channels


def _as_rows(write: Writer, source: Value, channels: int, tuning: Tuning) -> _Rows:
    sizes = write("Gather", write("Shape", source), [0, 2, 3])
    last = tuning.channels_last(write, source, sizes, channels)
    return _Rows([write("Reshape", last, [-1, channels])], None, sizes, channels)


def _late_one(write: Writer, table: Value) -> Value:
    """A 1 that depends on `table`, which stops runtimes from folding the filters.

    They are made on each run, just before their use: that takes next to no time, and stored they
    would be up to seven times the weights.
    """
    one = write("Min", write("ReduceMax", write("Shape", table), keepdims=0), 1)
    return write("Cast", one, to=ir.DataType.FLOAT)


def _transform(write: Writer, matrix: np.ndarray, tiles: Value, lanes: int) -> Value:
    """Applies `matrix` down the tiles and across them."""
    made, span = matrix.shape
    tiles = write("MatMul", matrix, write("Reshape", tiles, [lanes, span, -1]))
    return write("MatMul", matrix, write("Reshape", tiles, [lanes * made, span, -1]))


def _indices(write: Writer, sizes: Value, tile: int) -> tuple[Value, Value, Value, Value]:
    """For N x H x W pixels in rows: what each tile reads, whether that is inside the image, and
    for each pixel its tile and its place in that tile."""
    span = tile + 2
    batch, *sides = (write("Gather", sizes, axis) for axis in range(3))
    images = write("Reshape", write("Range", 0, batch, 1), [-1, 1, 1])
    read, owner, place, inside = images, images, None, None
    for axis, side in enumerate(sides):
        along = [1, -1, 1] if axis == 0 else [1, 1, -1]
        count = write("Div", write("Add", side, tile - 1), tile)
        starts = write("Reshape", write("Range", -1, write("Sub", side, 1), tile), along)
        offsets = np.divmod(np.arange(span * span), span)[axis].reshape(-1, 1, 1, 1)
        wanted = write("Add", starts, offsets)
        nearest = write("Min", write("Max", wanted, 0), write("Sub", side, 1))
        read = write("Add", write("Mul", read, side), nearest)
        exists = write("Equal", wanted, nearest)
        inside = exists if inside is None else write("And", inside, exists)
        pixels = write("Reshape", write("Range", 0, side, 1), along)
        own = write("Div", pixels, tile)
        owner = write("Add", write("Mul", owner, count), own)
        within = write("Sub", pixels, write("Mul", own, tile))
        place = within if place is None else write("Add", write("Mul", place, tile), within)
    assert inside is not None and place is not None
    return read, inside, owner, place


def _convolve(
    write: Writer,
    rows: _Rows,
    weight: Value,
    bias: list[Value],
    relu: bool,
    plan: Plan,
    tuning: Tuning,
) -> _Rows:
    points, outputs, made = (plan.tile + 2) ** 2, plan.tile**2, weight.shape[0]
    into, to_filters, out_of = transforms(plan.tile)
    table, zero_row = rows.table(write, tuning)
    filters = tuning.filters(write, to_filters, weight, _late_one(write, table))
    read, inside, owner, place = _indices(write, rows.sizes, plan.tile)
    read = write("Gather", rows.order, read) if rows.order is not None else read
    read = write("Reshape", write("Where", inside, read, zero_row), [points, -1])
    # Filled up to equal pieces, none of them empty.
    tiles = write("Gather", write("Shape", read), 1)
    each = write("Add", write("Div", tiles, plan.pieces), 1)
    spare = write("Reshape", write("Sub", write("Mul", each, plan.pieces), tiles), [1])
    read = write("Pad", read, write("Concat", [0, 0, 0], spare, axis=0))
    read = write("Transpose", write("Reshape", read, [points, plan.pieces, -1]), perm=[1, 0, 2])
    read = write("Reshape", read, [plan.turns, -1])

    pieces = []
    for turn in range(plan.turns):
        x = _transform(write, into, write("Gather", table, write("Gather", read, turn)), plan.lanes)
        x = write("MatMul", write("Reshape", x, [plan.lanes, points, -1, rows.channels]), filters)
        x = write("Reshape", _transform(write, out_of, x, plan.lanes), [-1, made])
        x = write("Add", x, bias[0]) if bias else x
        pieces.append(write("Relu", x) if relu else x)
    # A piece's rows run over places, then over its tiles.
    earlier = write("Mul", write("Div", owner, each), outputs - 1)
    order = write("Add", write("Mul", write("Add", earlier, place), each), owner)
    return _Rows(pieces, write("Reshape", order, [-1]), rows.sizes, made)
