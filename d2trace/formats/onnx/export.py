"""From a captured graph to an ONNX model of standard operators."""

import json

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import fx

from d2trace import __version__
from d2trace.capture.graph.program import to_program
from d2trace.errors import TraceError, first_line
from d2trace.formats.base import Draft
from d2trace.formats.onnx import keep_checks, lost_constants, quantize_linear
from d2trace.formats.onnx.exporter import exporting_to_onnx
from d2trace.formats.onnx.inner_shapes import inner_values, state_inner_shapes
from d2trace.formats.onnx.operators import OPSET, translations
from d2trace.signature import THRESHOLD_NAME

_IR_VERSION = 8  # the oldest that has this opset, so that older runtimes open the file
_SOURCE = "d2trace.source"
_OWN_OPERATORS = keep_checks.TRANSLATIONS | quantize_linear.TRANSLATIONS


def to_onnx(draft: Draft, with_shapes: bool = False) -> ir.Model:
    model = _translate(draft.graph)
    lost_constants.restore(model)
    draft.passes.run("file", model, tidy=common.RemoveUnusedNodesPass())
    _describe(model, draft)
    _strip(model)
    if with_shapes:
        state_inner_shapes(model)
    else:
        for value in inner_values(model):
            value.type = value.shape = None
    return model


def source_of(model: ir.Model) -> fx.GraphModule:
    """For "file" passes: the graph that `model` came from. Values are named after its nodes."""
    return model.meta[_SOURCE]


def _translate(graph: fx.GraphModule) -> ir.Model:
    # The threshold travels as an input, or the optimiser would merge it with equal constants.
    adjustable = (THRESHOLD_NAME,) if hasattr(graph, THRESHOLD_NAME) else ()
    try:
        with exporting_to_onnx(trust_values=graph.meta.get("helped", False)):
            model = torch.onnx.export(
                to_program(graph, adjustable),
                dynamo=True,
                opset_version=OPSET,
                custom_translation_table=translations() | _OWN_OPERATORS,
                optimize=True,
                verbose=False,
            ).model
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise TraceError(
            f"ONNX cannot express this graph: {first_line(cause)}\n"
            "  Use --format graphmodule; --traceback shows torch's own report."
        ) from error
    if adjustable:
        threshold = model.graph.inputs.pop()
        threshold.name = THRESHOLD_NAME
        threshold.const_value = ir.tensor(getattr(graph, THRESHOLD_NAME).numpy())
        model.graph.register_initializer(threshold)
    model.meta[_SOURCE] = graph
    return model


def _describe(model: ir.Model, draft: Draft) -> None:
    specs = [*draft.signature.inputs, *draft.signature.outputs]
    names = [*(spec.name for spec in specs), THRESHOLD_NAME]
    for name in {name for name in names if names.count(name) > 1}:
        raise TraceError(
            f"ONNX needs a name of its own for each input and output, and {name!r} is taken\n"
            "  Rename that output, or use --format graphmodule."
        )
    common.OutputFixPass()(model)  # one value cannot bear two names
    for value, spec in zip([*model.graph.inputs, *model.graph.outputs], specs, strict=True):
        value.name, value.shape = spec.name, ir.Shape(spec.shape)
    common.NameFixPass()(model)  # inner values give way
    model.producer_name, model.producer_version = "d2trace", __version__
    model.ir_version = _IR_VERSION
    model.metadata_props.clear()
    for key, names in vars(draft.labels).items():
        model.metadata_props[key] = json.dumps(names, ensure_ascii=False)


def _strip(model: ir.Model) -> None:
    """The exporter's notes are larger than a small model, and hold local paths."""
    common.RemoveUnusedOpsetsPass()(model)
    common.ClearMetadataAndDocStringPass()(model)
    for graph in model.graphs():
        results = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            value.metadata_props.clear()
        for value in graph.initializers.values():
            if not value.is_graph_input() and not value.is_graph_output():
                value.type = value.shape = None
