"""Gives a pyramid's upsampling the size of the map that it is added to, in place of a factor.

OpenVINO then sees that both have the same sides. Otherwise it copies the one, and takes the sum
out of its layout and back.
"""

import onnx_ir as ir

from d2trace.formats.onnx.writer import attributes_of, each_call
from d2trace.settings import ExportSettings


def apply(model: ir.Model, _settings: ExportSettings) -> bool:
    changed = False
    for write, add in each_call(model, "sized", "Add"):
        terms = {one.producer().op_type: one for one in add.inputs if one.producer() is not None}
        if terms.keys() != {"Conv", "Resize"} or len(terms["Resize"].uses()) != 1:
            continue
        larger, lateral = terms["Resize"], terms["Conv"].producer().inputs[0]
        if _repeats_pixels(resize := larger.producer()) and _have_same_sides(larger, lateral):
            smaller = resize.inputs[0]
            kept, sides = write("Shape", smaller, end=2), write("Shape", lateral, start=2)
            sizes = write("Concat", kept, sides, axis=0)
            write.replace(larger, "Resize", smaller, None, None, sizes, **attributes_of(resize))
            changed = True
    return changed


def _repeats_pixels(resize: ir.Node) -> bool:
    """Only a whole factor is exactly the quotient of the sizes."""
    factors = resize.inputs[2] if len(resize.inputs) == 3 else None
    stored = None if factors is None else ir.convenience.get_const_tensor(factors)
    is_whole = stored is not None and not (stored.numpy() % 1).any()
    return is_whole and attributes_of(resize).get("mode", "nearest") == "nearest"


def _have_same_sides(one: ir.Value, other: ir.Value) -> bool:
    if one.shape is None or other.shape is None or one.shape.has_unknown_dim():
        return False
    return one.shape[2:] == other.shape[2:] and one.shape.is_dynamic()
