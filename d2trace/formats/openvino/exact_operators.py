"""Replaces the operators whose results OpenVINO gets wrong for some ordinary values."""

from typing import Any

import numpy as np
from openvino import Type
from openvino import opset13 as op

from d2trace.formats.openvino.pin_precision import bodies
from d2trace.settings import ExportSettings

_REVERSED = {"Greater": op.less, "GreaterEqual": op.less_equal}  # the first are true for NaN
_TAKE_SIZES = ("Reshape", "Broadcast", "Slice", "Pad", "Range", "Interpolate", "TopK", "Tile")
_HALF_THE_BITS = np.float32(2**12)


def apply(model: Any, _settings: ExportSettings) -> bool:
    changed = False
    for body in bodies(model):
        values = _value_nodes(body)
        for node in body.get_ordered_ops():
            if (exact := _exact_form(node, node in values)) is not None:
                node.output(0).replace(exact.output(0))
                changed = True
    if changed:
        model.validate_nodes_and_infer_types()
    return changed


def _value_nodes(body: Any) -> set[Any]:
    """All but those that only compute sizes, which are small, and from which it infers shapes."""
    found: set[Any] = set()
    for node in body.get_ordered_ops()[::-1]:
        readers = (one for output in node.outputs() for one in output.get_target_inputs())
        if node.get_type_name() == "Result" or any(
            one.get_node() in found and not _takes_sizes(one) for one in readers
        ):
            found.add(node)
    return found


def _takes_sizes(port: Any) -> bool:
    return port.get_index() > 0 and port.get_node().get_type_name() in _TAKE_SIZES


def _exact_form(node: Any, is_value: bool) -> Any:
    if (name := node.get_type_name()) in _REVERSED and node.get_input_element_type(0).is_real():
        return _REVERSED[name](*node.input_values()[::-1])
    if name not in ("Abs", "Divide", "FloorMod", "Mod"):
        return None
    given, kind = node.input_values(), node.output(0).get_element_type()
    if not kind.is_signed():
        return None
    if name == "Abs":
        return _magnitude(*given)
    if kind.is_real():
        return _rest_of_floats(*given) if (name, kind) == ("Mod", Type.f32) else None
    if not is_value:
        return None
    floor, truncated, rest = _divide_integers(*given)
    if name == "Divide":
        return floor if node.get_attributes()["m_pythondiv"] else truncated
    return rest if name == "FloorMod" else _less_product(given[0], truncated, given[1])


def _magnitude(value: Any) -> Any:
    """Compiling drops an Abs of values computed from sizes, even of negative ones."""
    return op.maximum(value, op.negative(value))


def _less_product(value: Any, one: Any, other: Any) -> Any:
    return op.subtract(value, op.multiply(one, other))


def _divide_integers(top: Any, bottom: Any) -> tuple[Any, Any, Any]:
    """The quotient rounded down and towards zero, and what the first leaves.

    OpenVINO divides integers in float32. What a first guess leaves is small enough for that.
    """
    kind = top.get_element_type()
    guess = op.convert(op.divide(op.convert(top, Type.f32), op.convert(bottom, Type.f32)), kind)
    left, zero = _less_product(top, guess, bottom), op.constant(0, kind)
    rest = op.floor_mod(left, bottom)
    floor = op.add(guess, op.divide(op.subtract(left, rest), bottom))
    is_short = op.logical_and(op.less(floor, zero), op.not_equal(rest, zero))
    return floor, op.add(floor, op.convert(is_short, kind)), rest


def _rest_of_floats(top: Any, bottom: Any) -> Any:
    """C's fmod, which is exact. Products of halves of two floats are, too."""
    size, step = _magnitude(top), _magnitude(bottom)
    count, rest = op.floor(op.divide(size, step)), size
    many = op.multiply(op.floor(op.divide(count, _HALF_THE_BITS)), _HALF_THE_BITS)
    wide = op.multiply(step, _HALF_THE_BITS + 1)
    high = op.subtract(wide, op.subtract(wide, step))
    for times in (many, op.subtract(count, many)):
        for part in (high, op.subtract(step, high)):
            rest = _less_product(rest, times, part)
    rest = op.select(op.less(rest, np.float32(0)), op.add(rest, step), rest)
    rest = op.select(op.less(rest, step), rest, op.subtract(rest, step))
    return op.select(op.less(size, step), top, op.multiply(rest, op.sign(top)))
