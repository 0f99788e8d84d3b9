"""Each pass changes the graph, and not its results."""

import numpy as np
import pytest
import torch
from torch import nn

from d2trace.formats import SaveOptions, get_format
from d2trace.manifest import Manifest, TensorSpec
from d2trace.passes import winograd, winograd_torch
from d2trace.passes.int8_layers import Operation, hidden_layers
from d2trace.passes.pipeline import run_passes
from d2trace.rewrites.registry import rewrites_applied
from d2trace.rewrites.selection import nms
from d2trace.tracing.exporting import export_graph


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.masks = nn.Conv2d(8, 5, 1)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, image):
        x = self.norm(self.first(image)).relu_()
        rows = torch.arange(x.shape[0])
        corners = x[:, 0, 0, :2].abs()
        kept = nms(torch.cat([corners, corners + 1], 1), x[:, 1].sum((1, 2)), 0.9, limit=3)
        return {"own": self.masks(x)[rows, rows % 5], "flat": x.view(-1), "kept": kept}


def graph_of(module, example, axes):
    with rewrites_applied(module):
        free = {axis: (f"side{axis}", 1, 200) for axis in axes}
        return export_graph(module.eval(), {"image": example}, {"image": free})


@pytest.mark.parametrize(
    "name",
    [
        "fold_batch_norm",
        "own_class_masks",
        "channels_last",
        "early_nms_stop",
        "functional_form",
        "onnx_spelling",
        "follow_input_device",
    ],
)
def test_pass_keeps_results(name):
    torch.manual_seed(0)
    network = Network()
    graph = graph_of(network, torch.zeros(2, 3, 6, 6), [0])
    assert run_passes(graph, [name]) == [name]
    image = torch.randn(7, 3, 6, 6)
    torch.testing.assert_close(graph(image), network(image))


def test_half_precision_converts_layers_only():
    network, image = Network(), torch.randn(7, 3, 6, 6)
    graph = graph_of(network, image, [0])
    run_passes(graph, ["fold_batch_norm", "half_precision"])
    assert {buffer.dtype for buffer in graph.buffers()} == {torch.float16}
    torch.testing.assert_close(graph(image)["own"], network(image)["own"], atol=1e-2, rtol=0)


def test_a_write_through_a_view_is_left_in_place():
    class Aliased(nn.Module):
        def forward(self, image):
            x = image + 1
            x[0].mul_(2)
            return {"x": x}

    graph = graph_of(Aliased(), torch.zeros(2, 3), [0])
    assert run_passes(graph, ["functional_form"]) == []
    assert graph(torch.zeros(2, 3))["x"][:, 0].tolist() == [2, 1]


@pytest.mark.parametrize(
    "shape", [(1, 51, 67), (30, 14, 14), (2, 101, 70), (1, 1, 2600), (1, 99, 131)]
)
def test_winograd_in_torch(shape):
    conv, x = nn.Conv2d(200, 6, 3, padding=1), torch.randn(shape[0], 200, *shape[1:])
    assert winograd.plan_for(np.prod(shape), 200) is not None
    with torch.no_grad():
        got = winograd_torch.WinogradConv()(x, conv.weight, conv.bias)
        torch.testing.assert_close(got, conv(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("format", ["onnx", "openvino"])
@pytest.mark.parametrize("free_axes", [[2, 3], [0]], ids=["any size", "any count"])
def test_winograd_in_a_file(format, free_axes, tmp_path):
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Conv2d(128, 128, 3, padding=1) for _ in range(2))

        def forward(self, image):
            return {"y": self.layers[1](self.layers[0](image).relu())}

    module, example = Wide(), torch.zeros(2, 128, 14, 14)
    shape = [f"n{axis}" if axis in free_axes else size for axis, size in enumerate(example.shape)]
    specs = [TensorSpec("image", "float32", shape)], [TensorSpec("y", "float32", shape)]
    graph, manifest = graph_of(module, example, free_axes), Manifest(format, *specs)
    get_format(format).save(graph, tmp_path, manifest, SaveOptions())
    assert manifest.passes == ["winograd"]
    run = get_format(format).open_session(
        tmp_path, manifest, device="cpu", threads=1, score_threshold=None
    )
    for sizes in [3, 0, 1, 20] if free_axes == [0] else [(1, 1), (37, 50), (6, 13)]:
        x = torch.randn(sizes, 128, 14, 14) if free_axes == [0] else torch.randn(2, 128, *sizes)
        got = torch.tensor(run({"image": x.numpy()})["y"])
        torch.testing.assert_close(got, module(x)["y"], atol=1e-4, rtol=0)


def test_int8_leaves_the_last_layers_and_box_arithmetic_in_float():
    operations = [
        Operation("stem", "layer", ["image"]),
        Operation("relu", "relu", ["stem"]),
        Operation("deltas", "layer", ["relu"]),
        Operation("decode", "between", ["deltas", "anchors"]),
        Operation("clip", "relu", ["decode"]),
    ]
    assert hidden_layers(operations) == {"stem", "relu"}
