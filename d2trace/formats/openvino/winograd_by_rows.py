"""Winograd's method down the rows only: m rows of a 3x3 layer from m + 2 layers of 1x3.

That saves half of the products where square tiles save three quarters. But it rounds little enough
for bf16, and every step keeps OpenVINO's own layout.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from d2trace.formats.onnx.export import source_of
from d2trace.formats.onnx.winograd import is_predictor
from d2trace.formats.onnx.writer import Writer, attributes_of, each_call, known_size, only_reader
from d2trace.formats.passes import winograd
from d2trace.kernels.winograd import along_one_axis
from d2trace.settings import ExportSettings
from d2trace.tracing.torch_private.onednn import has_matrix_units

INTERLEAVE = "BatchToSpace"  # ONNX has none, so OpenVINO's reader is told of it
_TILE = 4  # larger ones round too much
_LEAST_CHANNELS, _LEAST_SQUARE_TILE = 256, 6  # that plan is for maps of 10,000 pixels or more


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    if has_matrix_units():  # their products cost less than the steps around them
        return False
    plans, changed = winograd.plans(source_of(model)), False
    for write, layer in each_call(model, "by_rows", "Conv"):
        (source, weight, *_), plan = layer.inputs, plans.get(layer.outputs[0].name)
        is_large = plan and plan.tile >= _LEAST_SQUARE_TILE and known_size(source, 0)
        if is_large and weight.is_initializer() and min(weight.shape[:2]) >= _LEAST_CHANNELS:
            _rewrite(write, layer)
            changed = True
    return changed


def _rewrite(write: Writer, layer: ir.Node) -> None:
    source, (result,) = layer.inputs[0], layer.outputs
    rows = _rows(write, layer)
    if relu := only_reader(result, "Relu"):
        rows, (result,) = [write("Relu", row) for row in rows], relu.outputs
    # A narrow predictor takes the rows in any order, and leaves less to interleave.
    widening = only_reader(result, "Cast")
    predictor = only_reader(widening.outputs[0] if widening else result, "Conv")
    if predictor and predictor.inputs[1].is_initializer() and is_predictor(predictor):
        rows = [write("Cast", row, **attributes_of(widening)) if widening else row for row in rows]
        rows = [write("Conv", row, *predictor.inputs[1:]) for row in rows]
        (result,) = predictor.outputs

    spare = write("Sub", write("Mul", write("Shape", rows[0]), _TILE), write("Shape", source))
    block, nothing = write.constant([1, 1, _TILE, 1]), write.constant([0, 0, 0, 0])
    ends = write("Mul", spare, [0, 0, 1, 0])
    write.replace(result, INTERLEAVE, write("Concat", *rows, axis=0), block, nothing, ends)


def _rows(write: Writer, layer: ir.Node) -> list[Value]:
    """The result's rows 0, m, 2m and so on, then its rows 1, m + 1, and so on."""
    source, weight, *bias = (value for value in layer.inputs if value is not None)
    made, channels = weight.shape[:2]
    into, to_filters, out_of = along_one_axis(_TILE)

    def typed(values: Value | np.ndarray) -> Value:
        return write("Cast", values, to=weight.dtype)

    taps, products = write("Cast", weight, to=ir.DataType.FLOAT), []
    for mixture, factors in zip(into, to_filters, strict=True):
        mixer = typed(np.tile(mixture[:, None], (channels, 1, 1, 1)))
        mixed = write(
            "Conv", source, mixer, group=channels, strides=[_TILE, 1], pads=[1, 0, _TILE, 0]
        )
        filters = typed(write("MatMul", factors[None], taps))
        products.append(write("Conv", mixed, filters, pads=[0, 1, 0, 1]))

    rows = []
    for factors in out_of:
        # By Horner's rule, as OpenVINO fuses a chain of operations but not a tree.
        (scale, total), *others = (term for term in zip(factors, products) if term[0])
        for factor, product in others:
            if abs(factor) != abs(scale):
                total, scale = write("Mul", total, typed(scale / factor)), factor
            total = write("Add" if factor == scale else "Sub", total, product)
        total = total if scale == 1 else write("Mul", total, typed(scale))
        rows.append(
            write("Add", total, write("Reshape", *bias, [1, made, 1, 1])) if bias else total
        )
    return rows
