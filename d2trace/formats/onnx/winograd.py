"""Rewrites an ONNX graph's large 3x3 convolutions as Winograd tiles, in standard operators."""

from typing import NamedTuple

import numpy as np
import onnx

from d2trace.formats.onnx.writer import Writer, attributes_of, known_shapes
from d2trace.passes import winograd
from d2trace.passes.winograd import Plan

_MOST_AT_ONCE = 36 * 64  # entries of a transform over both axes; beyond, two passes are faster


class _Rows(NamedTuple):
    """A map of `sizes` (N, H, W) as one row for each pixel, in pieces. `order` gives each pixel's
    row, unless they are in order already. A chain of layers only sorts its last result."""

    pieces: list[str]
    order: str | None
    sizes: str
    channels: int

    def table(self, write: Writer) -> str:
        """Ends in a row of zeros, which stands for all of the padding."""
        return write("Concat", *self.pieces, np.zeros((1, self.channels)), axis=0)


def apply(model: onnx.ModelProto, plans: dict[str, Plan], format: str) -> dict[str, int]:
    """`plans` names the Conv nodes to rewrite, by their output. Gives each result's width."""
    graph, write = model.graph, Writer(model.graph, "winograd")
    stored, shapes = {tensor.name: tensor for tensor in graph.initializer}, known_shapes(graph)
    readers: dict[str, list[onnx.NodeProto]] = {}
    for node in graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)
    tiled: dict[str, _Rows] = {}
    for node in graph.node:
        if (result := node.output[0]) in tiled:
            continue
        is_layer = node.op_type == "Conv" and node.input[1] in stored
        plan = plans.get(result)
        if not is_layer or not (plan or node.input[0] in tiled and _is_predictor(node, stored)):
            write.nodes.append(node)
            continue
        source, weight, *bias = (name for name in node.input if name)
        made, channels = stored[weight].dims[:2]
        single = shapes.get(source, [0])[0] == 1
        rows = tiled.get(source) or _as_rows(write, source, channels, format, single)
        if plan is None:
            taps = write("Reshape", write("Transpose", weight, perm=[2, 3, 1, 0]), [channels, made])
            pieces = [write("Gemm", piece, taps, *bias) for piece in rows.pieces]
            rows = rows._replace(pieces=pieces, channels=made)
        else:
            followers = readers.get(result, [])
            relu = [n.op_type for n in followers] == ["Relu"]
            if relu := relu and all(o.name != result for o in graph.output):
                result = followers[0].output[0]
            filters = _filters(write, stored[weight], rows.table(write), plan.tile, format)
            rows = tiled[result] = _convolve(write, rows, filters, made, bias, relu, plan)
        last = write("Gather", rows.table(write), rows.order)
        last = write("Reshape", last, write("Concat", rows.sizes, [made], axis=0), allowzero=1)
        write.named(result, "Transpose", last, perm=[0, 3, 1, 2])
    write.finish()
    return {name: rows.channels for name, rows in tiled.items()}


def _is_predictor(conv: onnx.NodeProto, stored: dict[str, onnx.TensorProto]) -> bool:
    """A 1x1 layer that narrows its input: cheaper to run on rows than to transpose for."""
    (made, channels, *kernel), given = stored[conv.input[1]].dims, attributes_of(conv)
    plain = {given.get("group", 1), *given.get("strides", []), *kernel} == {1}
    return plain and not any(given.get("pads", [])) and made * 2 <= channels


def _as_rows(write: Writer, source: str, channels: int, format: str, single: bool) -> _Rows:
    sizes = write("Gather", write("Shape", source), [0, 2, 3])
    if format != "openvino":
        last = write("Transpose", source, perm=[0, 2, 3, 1])
    elif single:  # with the 1 in the channels' place, its channels-last memory is merely copied
        last = write("Transpose", source, perm=[2, 0, 3, 1])
    else:  # it transposes three axes several times faster than four
        area = write("ReduceProd", write("Gather", sizes, [1, 2]))
        shape = write("Concat", write("Gather", sizes, [0]), [channels], area, axis=0)
        last = write("Transpose", write("Reshape", source, shape, allowzero=1), perm=[0, 2, 1])
    return _Rows([write("Reshape", last, [-1, channels])], None, sizes, channels)


def _filters(write: Writer, weight: onnx.TensorProto, table: str, tile: int, format: str) -> str:
    """Made on each run, just before their use: that takes next to no time, and stored they would
    be up to seven times the weights. A 1 that depends on `table` stops runtimes folding them."""
    one = write("Min", write("ReduceMax", write("Shape", table), keepdims=0), 1)
    one = write("Cast", one, to=onnx.TensorProto.FLOAT)
    (made, channels, *_), matrix = weight.dims, winograd.transforms(tile).filters
    if format == "openvino":  # it would keep two more copies of a constant operand
        taps = write("Transpose", write("Mul", write("Reshape", weight.name, [-1, 9]), one))
        filters = write("Reshape", write("MatMul", matrix, taps), [-1, made, channels])
        return write("Transpose", filters, perm=[0, 2, 1])
    taps = write("Reshape", write("Transpose", weight.name, perm=[2, 3, 1, 0]), [9, -1])
    return write("Reshape", write("MatMul", write("Mul", matrix, one), taps), [-1, channels, made])


def _transform(write: Writer, matrix: np.ndarray, tiles: str) -> str:
    """Applies `matrix` down the tiles and across them."""
    made, span = matrix.shape
    if matrix.size**2 <= _MOST_AT_ONCE:
        return write("MatMul", np.kron(matrix, matrix), write("Reshape", tiles, [span**2, -1]))
    tiles = write("MatMul", matrix, write("Reshape", tiles, [span, -1]))
    return write("MatMul", matrix, write("Reshape", tiles, [made, span, -1]))


def _indices(write: Writer, sizes: str, tile: int) -> tuple[str, str, str, str]:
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
    write: Writer, rows: _Rows, filters: str, made: int, bias: list[str], relu: bool, plan: Plan
) -> _Rows:
    points, outputs = (plan.tile + 2) ** 2, plan.tile**2
    read, inside, owner, place = _indices(write, rows.sizes, plan.tile)
    table = rows.table(write)
    zero_row = write("Sub", write("Gather", write("Shape", table), 0), 1)
    read = write("Gather", rows.order, read) if rows.order else read
    read = write("Reshape", write("Where", inside, read, zero_row), [points, -1])
    # Filled up to equal pieces, none of them empty.
    tiles = write("Gather", write("Shape", read), 1)
    each = write("Add", write("Div", tiles, plan.pieces), 1)
    spare = write("Reshape", write("Sub", write("Mul", each, plan.pieces), tiles), [1])
    read = write("Pad", read, write("Concat", [0, 0, 0], spare, axis=0))
    read = write("Reshape", read, [points, plan.pieces, -1])

    into, _, out_of = winograd.transforms(plan.tile)
    pieces = []
    for piece in range(plan.pieces):
        x = write("Gather", table, write("Gather", read, piece, axis=1))
        x = _transform(write, into, x)
        x = write("MatMul", write("Reshape", x, [points, -1, rows.channels]), filters)
        x = write("Reshape", _transform(write, out_of, x), [-1, made])
        x = write("Add", x, bias[0]) if bias else x
        pieces.append(write("Relu", x) if relu else x)
    # A piece's rows run over places, then over its tiles.
    earlier = write("Mul", write("Div", owner, each), outputs - 1)
    order = write("Add", write("Mul", write("Add", earlier, place), each), owner)
    return _Rows(pieces, write("Reshape", order, [-1]), rows.sizes, made)
