"""Rewrites an ONNX graph's large 3x3 convolutions as Winograd tiles, in standard operators."""

import numpy as np
import onnx

from d2trace.passes import winograd
from d2trace.passes.onnx_writer import Writer, attributes_of
from d2trace.passes.winograd import Plan


def apply(model: onnx.ModelProto, plans: dict[str, Plan], format: str) -> dict[str, int]:
    """`plans` names the Conv nodes to rewrite, by their output. Gives each result's width."""
    graph, write = model.graph, Writer(model.graph, "winograd")
    stored = {tensor.name: tensor for tensor in graph.initializer}
    readers: dict[str, list[onnx.NodeProto]] = {}
    for node in graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)
    rows_of: dict[str, tuple[str, str]] = {}  # results that also exist as rows of pixels
    done, widths = set(), {}
    for node in graph.node:
        if (result := node.output[0]) in done:
            continue
        is_layer = node.op_type == "Conv" and node.input[1] in stored
        plan = plans.get(result)
        if not is_layer or not (plan or node.input[0] in widths and _is_predictor(node, stored)):
            write.nodes.append(node)
            continue
        source, weight, *bias = (name for name in node.input if name)
        dims = tuple(stored[weight].dims)
        if source not in rows_of:
            rows_of[source] = _as_rows(write, source, dims[1], format)
        rows, sizes = rows_of[source]
        taps = write("Transpose", weight, perm=[2, 3, 1, 0])
        if plan is None:
            rows = write("Gemm", rows, write("Reshape", taps, [dims[1], -1]), *bias)
        else:
            followers = readers.get(result, [])
            relu = [n.op_type for n in followers] == ["Relu"]
            if relu := relu and all(o.name != result for o in graph.output):
                done.add(result := followers[0].output[0])
            filters = _filters(write, taps, rows, dims, plan.tile)
            rows = _convolve(write, rows, sizes, filters, dims, bias, relu, plan)
            rows_of[result], widths[result] = (rows, sizes), dims[0]
        last = write("Reshape", rows, write("Concat", sizes, [dims[0]], axis=0), allowzero=1)
        write.named(result, "Transpose", last, perm=[0, 3, 1, 2])
    write.finish()
    return widths


def _is_predictor(conv: onnx.NodeProto, stored: dict[str, onnx.TensorProto]) -> bool:
    """A 1x1 layer that narrows its input: cheaper to run on rows than to transpose for."""
    (made, channels, *kernel), given = stored[conv.input[1]].dims, attributes_of(conv)
    plain = {given.get("group", 1), *given.get("strides", []), *kernel} == {1}
    return plain and not any(given.get("pads", [])) and made * 2 <= channels


def _as_rows(write: Writer, source: str, channels: int, format: str) -> tuple[str, str]:
    """An N x C x H x W map as one row for each pixel, and its N, H and W."""
    sizes = write("Gather", write("Shape", source), [0, 2, 3])
    if format == "openvino":  # it transposes three axes several times faster than four
        area = write("ReduceProd", write("Gather", sizes, [1, 2]))
        shape = write("Concat", write("Gather", sizes, [0]), [channels], area, axis=0)
        last = write("Transpose", write("Reshape", source, shape, allowzero=1), perm=[0, 2, 1])
    else:
        last = write("Transpose", source, perm=[0, 2, 3, 1])
    return write("Reshape", last, [-1, channels]), sizes


def _filters(write: Writer, taps: str, rows: str, dims: tuple[int, ...], tile: int) -> str:
    """Made on each run, just before their use: that takes next to no time, and stored they would
    be up to seven times the weights. A 1 that depends on `rows` stops runtimes folding them."""
    one = write("Min", write("ReduceMax", write("Shape", rows), keepdims=0), 1)
    one = write("Cast", one, to=onnx.TensorProto.FLOAT)
    matrix = write("Mul", winograd.transforms(tile).filters, one)
    filters = write("MatMul", matrix, write("Reshape", taps, [9, -1]))
    return write("Reshape", filters, [-1, dims[1], dims[0]])


def _transform(write: Writer, matrix: np.ndarray, tiles: str) -> str:
    """Applies `matrix` down the tiles, then across them."""
    made, span = matrix.shape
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
    write: Writer,
    rows: str,
    sizes: str,
    filters: str,
    shape: tuple[int, ...],
    bias: list[str],
    relu: bool,
    plan: Plan,
) -> str:
    points, outputs = (plan.tile + 2) ** 2, plan.tile**2
    read, inside, owner, place = _indices(write, sizes, plan.tile)
    # One row of zeros after the last pixel stands for all of the padding.
    padded = write("Concat", rows, np.zeros((1, shape[1]), np.float32), axis=0)
    zero_row = write("ReduceProd", sizes, keepdims=0)
    read = write("Reshape", write("Where", inside, read, zero_row), [points, -1])
    # Filled up to equal pieces, none of them empty.
    tiles = write("Gather", write("Shape", read), 1)
    each = write("Add", write("Div", tiles, plan.pieces), 1)
    spare = write("Reshape", write("Sub", write("Mul", each, plan.pieces), tiles), [1])
    read = write("Pad", read, write("Concat", [0, 0, 0], spare, axis=0))
    read = write("Reshape", read, [points, plan.pieces, -1])

    into, _, out_of = winograd.transforms(plan.tile)
    results = []
    for piece in range(plan.pieces):
        x = write("Gather", padded, write("Gather", read, piece, axis=1))
        x = _transform(write, into, x)
        x = write("MatMul", write("Reshape", x, [points, -1, shape[1]]), filters)
        x = _transform(write, out_of, x)
        x = write("Reshape", x, [-1, shape[0]])
        x = write("Add", x, bias[0]) if bias else x
        results.append(write("Relu", x) if relu else x)
    joined = write("Concat", *results, axis=0) if plan.pieces > 1 else results[0]
    # A piece's rows run over places, then over its tiles.
    earlier = write("Mul", write("Div", owner, each), outputs - 1)
    order = write("Add", write("Mul", write("Add", earlier, place), each), owner)
    return write("Gather", joined, write("Reshape", order, [-1]))
