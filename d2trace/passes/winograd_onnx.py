"""Rewrites an ONNX graph's large 3x3 convolutions as Winograd tiles, in standard operators."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from d2trace.passes import winograd
from d2trace.passes.winograd import Plan


class _Writer:
    """Appends nodes; equal constants and equal calls are written once."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self._known: dict[Any, str] = {}

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        key: Any = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._known:
            self._known[key] = f"winograd_{len(self._known)}"
            self.graph.initializer.append(numpy_helper.from_array(array, self._known[key]))
        return self._known[key]

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        key = (operator, *names, repr(attributes))
        if key not in self._known:
            name = self._known[key] = f"winograd_{len(self._known)}"
            self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return self._known[key]


def apply(model: onnx.ModelProto, plans: dict[str, Plan], format: str) -> dict[str, int]:
    """`plans` names the Conv nodes to rewrite, by their output. Gives each result's width."""
    graph, write = model.graph, _Writer(model.graph)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    readers: dict[str, list[onnx.NodeProto]] = {}
    for node in graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)
    rows_of: dict[str, tuple[str, str]] = {}  # results that also exist as rows of pixels
    done, widths = set(), {}
    for node in graph.node:
        if node.output[0] in done:
            continue
        if (
            (plan := plans.get(node.output[0])) is None
            or node.op_type != "Conv"
            or node.input[1] not in stored
        ):
            write.nodes.append(node)
            continue
        source, result = node.input[0], node.output[0]
        if source not in rows_of:
            rows_of[source] = _as_rows(write, source, stored[node.input[1]].dims[1], format)
        followers = readers.get(result, [])
        relu = [n.op_type for n in followers] == ["Relu"]
        relu = relu and all(o.name != result for o in graph.output)
        if relu:
            done.add(result := followers[0].output[0])
        rows, sizes = rows_of[source]
        weight, *bias = (name for name in node.input[1:] if name)
        dims = tuple(stored[weight].dims)
        # Runtimes fold this when they load the file, which stays as small as it was.
        taps = write("Reshape", write("Transpose", weight, perm=[2, 3, 1, 0]), [9, -1])
        filters = write("MatMul", winograd.transforms(plan.tile).filters, taps)
        filters = write("Reshape", filters, [-1, dims[1], dims[0]])
        rows = _convolve(write, rows, sizes, filters, dims, bias, relu, plan)
        rows_of[result], widths[result] = (rows, sizes), dims[0]
        last = write("Reshape", rows, write("Concat", sizes, [dims[0]], axis=0), allowzero=1)
        write.nodes.append(
            helper.make_node("Transpose", [last], [result], result, perm=[0, 3, 1, 2])
        )
    _keep_needed(graph, write.nodes)
    return widths


def _as_rows(write: _Writer, source: str, channels: int, format: str) -> tuple[str, str]:
    """An N x C x H x W map as one row for each pixel, and its N, H and W."""
    sizes = write("Gather", write("Shape", source), [0, 2, 3])
    if format == "openvino":  # it transposes three axes several times faster than four
        area = write("ReduceProd", write("Gather", sizes, [1, 2]))
        shape = write("Concat", write("Gather", sizes, [0]), [channels], area, axis=0)
        last = write("Transpose", write("Reshape", source, shape, allowzero=1), perm=[0, 2, 1])
    else:
        last = write("Transpose", source, perm=[0, 2, 3, 1])
    return write("Reshape", last, [-1, channels]), sizes


def _transform(write: _Writer, matrix: np.ndarray, tiles: str) -> str:
    """Applies `matrix` down the tiles, then across them."""
    made, span = matrix.shape
    tiles = write("MatMul", matrix, write("Reshape", tiles, [span, -1]))
    return write("MatMul", matrix, write("Reshape", tiles, [made, span, -1]))


def _indices(write: _Writer, sizes: str, tile: int) -> tuple[str, str, str, str]:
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
    write: _Writer,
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


def _keep_needed(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    needed, kept = {value.name for value in graph.output}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(onnx.NodeProto.FromString(node.SerializeToString()))
            needed.update(_reads(node))
    graph.ClearField("node")
    graph.node.extend(reversed(kept))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def _reads(node: onnx.NodeProto) -> list[str]:
    inner = [inner for attribute in node.attribute for inner in attribute.g.node]
    return [*node.input, *(name for one in inner for name in _reads(one))]
