import onnx_ir as ir
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torchvision.ops import roi_align

from d2trace.formats.onnx import row_pooling as row_pooling_onnx
from d2trace.formats.torch.cpu import row_pooling as row_pooling_torch
from d2trace.settings import ExportSettings

CHANNELS, SCALE, BINS = 128, 0.25, (7, 5)
# No size, reversed, the whole map, past each edge, wholly outside, and on pixel centres.
AWKWARD = [
    [8, 8, 8, 8],
    [30, 30, 20, 10],
    [0, 0, 124, 92],
    [-40, -30, 20, 20],
    [100, 70, 300, 200],
    [-90, -90, -50, -50],
    [400, 10, 500, 30],
    [2, 2, 42, 58],
]


def in_onnx(samples, aligned):
    value = helper.make_tensor_value_info
    pool = helper.make_node(
        "RoiAlign",
        ["x", "boxes", "images"],
        ["y"],
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=BINS[0],
        output_width=BINS[1],
        sampling_ratio=samples,
        spatial_scale=SCALE,
    )
    inputs = [
        value("x", TensorProto.FLOAT, [None] * 4),
        value("boxes", TensorProto.FLOAT, [None, 4]),
        value("images", TensorProto.INT64, [None]),
    ]
    result = [value("y", TensorProto.FLOAT, [None, CHANNELS, *BINS])]
    graph = helper.make_graph([pool], "pool", inputs, result, value_info=result)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    assert row_pooling_onnx.apply(model := ir.from_proto(model), ExportSettings())
    model = ir.to_proto(RemoveUnusedNodesPass()(model).model)
    assert "RoiAlign" not in {node.op_type for node in model.graph.node}
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(x, rois):
        given = {"x": x, "boxes": rois[:, 1:], "images": rois[:, 0].long()}
        return torch.tensor(session.run(None, {k: v.numpy() for k, v in given.items()})[0])

    return run


def in_torch(samples, aligned):
    def run(x, rois):
        x = x.contiguous(memory_format=torch.channels_last)
        return row_pooling_torch.roi_align(x, rois, SCALE, *BINS, samples, aligned)

    return run


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("runtime", [in_onnx, in_torch])
def test_equals_torchvision(runtime, samples, aligned):
    torch.manual_seed(0)
    run = runtime(samples, aligned)
    for size, count in [((23, 31), 150), ((23, 31), 0), ((23, 31), 1), ((1, 2), 40), ((90, 4), 13)]:
        x, corners = torch.randn(2, CHANNELS, *size), torch.rand(count, 2) * 100 - 10
        boxes = torch.cat([corners, corners + torch.rand(count, 2) ** 2 * 120], 1)
        boxes = torch.cat([boxes, torch.tensor(AWKWARD)]) if count > 1 else boxes
        rois = torch.cat([torch.randint(2, (len(boxes), 1)), boxes], 1)
        expected = roi_align(x, rois, BINS, SCALE, samples, aligned)
        assert not count or expected.abs().max() > 0.1
        torch.testing.assert_close(run(x, rois), expected, atol=1e-4, rtol=0)
