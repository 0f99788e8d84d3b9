"""Static graphs parse and build with TensorRT-RTX, which needs no GPU for that. Nothing is run."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes import common
from PIL import Image

import d2trace
from d2trace.formats.onnx.writer import attributes_of, each_call
from d2trace.models.scenes import drawn_scene
from tests.families import build

pytestmark = pytest.mark.slow


def with_stand_ins(file):
    """TensorRT-RTX has no NMS, and its RoiAlign needs a driver. Each gives way to arithmetic that
    reads the same inputs, so that nothing before it is dropped, and has the same shape."""
    model = ir.load(file)
    common.ShapeInferencePass(strict_mode=False)(model)
    for write, node in each_call(model, "stand_in", "NonMaxSuppression", "RoiAlign"):
        floats = (write("Cast", value, to=ir.DataType.FLOAT) for value in node.inputs[:2])
        total = write("Add", *(write("ReduceMax", value, keepdims=0) for value in floats))
        if node.op_type == "RoiAlign":
            sides = [attributes_of(node)[f"output_{side}"] for side in ("height", "width")]
            shape = [node.inputs[1].shape[0], node.inputs[0].shape[1], *sides]
        else:
            total = write("Cast", total, to=ir.DataType.INT64)
            shape = [int(node.inputs[2].const_value.numpy().item()), 3]
        write.replace(node.outputs[0], "Expand", total, write.constant(shape))
    common.RemoveUnusedNodesPass()(model)
    return ir.to_proto(model).SerializeToString()


@pytest.mark.parametrize("variant", ["fp32", "fp16", "int8", "batch"])
@pytest.mark.parametrize("family", ["mask_rcnn", "retinanet", "keypoint"])
def test_a_static_graph_parses_and_builds(family, variant, tmp_path):
    trt = pytest.importorskip("tensorrt_rtx", reason="pip install '.[test-all]'")
    options = {"batch": 2} if variant == "batch" else {"precision": variant}
    if variant == "int8":
        for seed in range(3):
            Image.fromarray(drawn_scene(96, 128, seed)).save(tmp_path / f"{seed}.png")
        options["calibrate"] = tmp_path
    options |= {"format": "onnx", "static": (96, 128), "target": "gpu", "verify": False}
    d2trace.export(build(family), tmp_path / "out", **options)
    graph = ir.load(file := tmp_path / "out/model.onnx").graph
    points = [
        node.inputs[2].const_value.numpy() for node in graph if "QuantizeLinear" in node.op_type
    ]
    assert bool(points) == (variant == "int8")
    assert all(point.dtype == np.int8 and not point.any() for point in points)

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    parser = trt.OnnxParser(network := builder.create_network(), logger)
    assert parser.parse(with_stand_ins(file)), parser.get_error(0)
    assert builder.build_serialized_network(network, builder.create_builder_config()).nbytes > 1e6
