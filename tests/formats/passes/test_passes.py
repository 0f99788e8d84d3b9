"""Each pass changes the graph, and not its results."""

import pytest
import torch
from torch import nn

from d2trace.capture.quantized.int8_layers import Operation, hidden_layers
from d2trace.capture.rewrites.selection import nms
from tests.formats.passes.graphs import graph_of, run_passes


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
    run_passes(graph, ["fold_batch_norm", "half_precision"], image)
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


def test_int8_leaves_the_last_layers_and_box_arithmetic_in_float():
    operations = [
        Operation("stem", "layer", ["image"]),
        Operation("relu", "relu", ["stem"]),
        Operation("deltas", "layer", ["relu"]),
        Operation("decode", "between", ["deltas", "anchors"]),
        Operation("clip", "relu", ["decode"]),
    ]
    assert hidden_layers(operations) == {"stem", "relu"}
