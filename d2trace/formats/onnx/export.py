"""From a captured graph to an ONNX model of standard operators."""

import json
from typing import Any

import onnx
import torch
from onnx import numpy_helper

from d2trace import __version__
from d2trace.errors import TraceError
from d2trace.formats.base import THRESHOLD_NAME, Draft
from d2trace.formats.onnx import accelerator_types
from d2trace.formats.onnx import row_pooling as row_pooling_onnx
from d2trace.formats.onnx import winograd as winograd_onnx
from d2trace.formats.onnx.exporter import exporting_to_onnx
from d2trace.formats.onnx.operators import OPSET, translations
from d2trace.formats.openvino import pool_channels_last
from d2trace.passes import winograd
from d2trace.passes.runner import Pass
from d2trace.torch_export.program import to_program

_IR_VERSION = 8  # the oldest that has this opset, so that older runtimes open the file


def to_onnx(draft: Draft) -> onnx.ModelProto:
    graph, settings = draft.graph, draft.settings
    wanted = {"winograd", "row_pooling"} - settings.skip_passes if settings.tuned_for_cpu else ()
    plans = winograd.plans(graph, settings.format) if "winograd" in wanted else {}
    # The threshold travels as an input, or the optimiser would merge it with equal constants.
    adjustable = [THRESHOLD_NAME] if hasattr(graph, THRESHOLD_NAME) else []
    try:
        with exporting_to_onnx():
            model = torch.onnx.export(
                to_program(graph, tuple(adjustable)),
                dynamo=True,
                opset_version=OPSET,
                input_names=[*(spec.name for spec in draft.signature.inputs), *adjustable],
                output_names=[spec.name for spec in draft.signature.outputs],
                custom_translation_table=translations(),
                verbose=False,
            ).model_proto
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise TraceError(
            f"ONNX cannot express this graph: {str(cause).strip().splitlines()[0]}\n"
            "  Use --format graphmodule; --traceback shows torch's own report."
        ) from error
    if adjustable:
        model.graph.input.pop()
        value = getattr(graph, THRESHOLD_NAME).numpy()
        model.graph.initializer.append(numpy_helper.from_array(value, THRESHOLD_NAME))
    if rewritten := winograd_onnx.apply(model, plans, settings.format):
        draft.passes.applied.append(Pass("winograd", "file", lambda *_: True))
        if settings.format == "openvino":
            pool_channels_last.apply(model, rewritten)
    # OpenVINO's own RoiAlign is fast.
    pools_slowly = settings.format == "onnx" and "row_pooling" in wanted
    if pools_slowly and row_pooling_onnx.apply(model):
        draft.passes.applied.append(Pass("row_pooling", "file", lambda *_: True))
    if settings.static and accelerator_types.apply(model):
        draft.passes.applied.append(Pass("accelerator_types", "file", lambda *_: True))
    _describe(model, draft)
    return model


def _describe(model: onnx.ModelProto, draft: Draft) -> None:
    for value, spec in zip(
        [*model.graph.input, *model.graph.output],
        [*draft.signature.inputs, *draft.signature.outputs],
    ):
        shape = value.type.tensor_type.shape
        shape.ClearField("dim")
        for size in spec.shape:
            shape.dim.add(**{"dim_value" if isinstance(size, int) else "dim_param": size})
    _strip(model.graph)
    model.ClearField("metadata_props")
    model.producer_name, model.producer_version = "d2trace", __version__
    model.ir_version = _IR_VERSION
    for key, names in vars(draft.labels).items():
        model.metadata_props.add(key=key, value=json.dumps(names, ensure_ascii=False))


def _strip(graph: Any) -> None:
    """The exporter's notes are larger than a small model, and hold local paths."""
    graph.ClearField("value_info")
    for entry in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        entry.ClearField("metadata_props")
        entry.ClearField("doc_string")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _strip(attribute.g)
