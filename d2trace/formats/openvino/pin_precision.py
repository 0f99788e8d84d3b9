"""Holds a file to its own precision under OpenVINO's defaults, which are bf16 on recent CPUs.

A file cannot set the precision hint. It can mark a layer as precise, but the mark is lost wherever
compiling puts another layer in its place. OpenVINO also spares each layer that reaches an output
without passing a heavy one. So heavy layers are written in forms that compiling leaves alone, and
the others get a path to an output that changes no value.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from openvino import opset13
from openvino.utils.node_factory import NodeFactory

from d2trace.settings import ExportSettings

_PINNED = "precision_pinned"  # in the model's runtime information
_HEAVY = ("Convolution", "GroupConvolution", "MatMul", "Interpolate")
_KEEP_THEIR_MARK = ("Add", "Relu", "Constant", "Parameter")
_TURNED, _SPARING = "/pinned_turned", "pinned_sparing"


def apply(model: Any, _settings: ExportSettings) -> bool:
    for body in bodies(model):
        constant = _constant_nodes(body)
        for node in body.get_ordered_ops():
            if node.get_type_name() == "MatMul" and node not in constant:
                _settle_product(node, constant)
            elif node.get_type_name() == "Interpolate":
                _settle_resize(node)
        _spare_light_layers(body)
    model.validate_nodes_and_infer_types()
    model.set_rt_info("yes", _PINNED)
    return True


def mark_layers(file: Path) -> None:
    """In the saved file, since the library would write a mark that its earlier releases skip."""
    tree = ElementTree.parse(file)
    for layer in tree.iter("layer"):
        if (marks := layer.find("rt_info")) is None:
            marks = ElementTree.SubElement(layer, "rt_info")
        if not any(mark.get("name") in ("precise", "DisablePrecisionConversion") for mark in marks):
            ElementTree.SubElement(marks, "attribute", name="precise", version="0")
    tree.write(file, "utf-8", xml_declaration=True)


def is_pinned(model: Any) -> bool:
    return bool(model.has_rt_info(_PINNED))


def unpin(model: Any) -> None:
    """Takes out the extra work, for a caller that sets the precision hint."""
    for body in bodies(model):
        for node in body.get_ordered_ops():
            if node.get_friendly_name().startswith(_SPARING):
                node.output(0).replace(node.input_value(1))
            elif node.get_friendly_name().endswith(_TURNED):
                product = node.input_value(0).get_node()
                weight, data = product.input_values()
                flips = not product.get_transpose_b(), not product.get_transpose_a()
                node.output(0).replace(opset13.matmul(data, weight, *flips).output(0))


def bodies(model: Any) -> Iterator[Any]:
    """The model, and those inside its branches and loops, which are compiled one by one."""
    for node in model.get_ops():
        if node.get_type_name() == "If":
            yield from bodies(node.get_then_body())
            yield from bodies(node.get_else_body())
        elif node.get_type_name() in ("Loop", "TensorIterator"):
            yield from bodies(node.get_function())
    yield model


def _constant_nodes(body: Any) -> set[Any]:
    found: set[Any] = set()
    for node in body.get_ordered_ops():
        sources = [value.get_node() for value in node.input_values()]
        if node.get_type_name() != "Parameter" and found.issuperset(sources):
            found.add(node)
    return found


def _rank(value: Any) -> int:
    """0 where it is not known."""
    rank = value.get_partial_shape().rank
    return rank.get_length() if rank.is_static else 0


def _last_two_swapped(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _settle_product(node: Any, constant: set[Any]) -> None:
    """Compiling would fold a transpose into it, and make a weight on its right a linear layer."""
    values, flips = node.input_values(), [node.get_transpose_a(), node.get_transpose_b()]
    if min(map(_rank, values)) < 2 or values[0].get_node().get_type_name() == "FakeQuantize":
        return
    for side in (0, 1):
        while (source := values[side].get_node()).get_type_name() == "Transpose":
            order = source.input_value(1).get_node()
            if order.get_type_name() != "Constant":
                break
            if order.get_data().tolist() != _last_two_swapped(_rank(values[side])):
                break
            values[side], flips[side] = source.input_value(0), not flips[side]
    if values[1].get_node() in constant:
        product = opset13.matmul(values[1], values[0], not flips[1], not flips[0])
        settled = opset13.transpose(product, _last_two_swapped(_rank(product.output(0))))
        settled.set_friendly_name(node.get_friendly_name() + _TURNED)
    else:
        settled = opset13.matmul(*values, *flips)
        settled.set_friendly_name(node.get_friendly_name())
    node.output(0).replace(settled.output(0))


def _settle_resize(node: Any) -> None:
    """Compiling would replace it with the operator's earlier version."""
    if node.get_type_info().version_id != "opset11":
        return
    data, target, *axes = node.input_values()
    attributes = node.get_attributes()
    count = opset13.shape_of(target)
    by_sizes = attributes["shape_calculation_mode"] == "sizes"
    unused = opset13.broadcast(np.float32(1) if by_sizes else np.int64(1), count).output(0)
    inputs = [data, *((target, unused) if by_sizes else (unused, target)), *axes]
    settled = NodeFactory("opset4").create("Interpolate", inputs, attributes)
    settled.set_friendly_name(node.get_friendly_name())
    node.output(0).replace(settled.output(0))


def _spare_light_layers(body: Any) -> None:
    """One value from before each heavy layer picks between two copies of an output."""
    constant, at_risk, samples = _constant_nodes(body), set(), dict[Any, Any]()
    for node in body.get_ordered_ops():
        risky = [value for value in node.input_values() if value.get_node() in at_risk]
        # A second reader of a quantized value makes the compiled model lose far more.
        if node.get_type_name() in (*_HEAVY, "FakeQuantize"):
            samples |= {(one.get_node(), one.get_index()): one for one in risky}
        elif node not in constant and (risky or node.get_type_name() not in _KEEP_THEIR_MARK):
            at_risk.add(node)
    values = [one for one in samples.values() if one.get_element_type().is_real() and _rank(one)]
    if not values:
        return
    firsts = opset13.concat([_first_value(value) for value in values], 0)
    choice = opset13.reduce_logical_or(opset13.is_nan(firsts), 0)
    # A whole number could be rounded on its way through.
    result = max(body.get_results(), key=lambda one: one.get_element_type().is_real())
    output = result.input_value(0)
    same = opset13.select(choice, output, output, name=_SPARING)
    same.output(0).set_names(output.get_names())
    output.set_names(set())
    result.input(0).replace_source_output(same.output(0))


def _first_value(value: Any) -> Any:
    """As a list, which is empty if the tensor is."""
    ones = np.ones(_rank(value), np.int64)
    corner = opset13.slice(value, ones * 0, ones, ones)
    return opset13.convert(opset13.reshape(corner, [-1], False), np.float32)
