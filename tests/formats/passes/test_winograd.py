import pytest
import torch
from torch import nn

from d2trace.capture.graph.exporting import export_graph
from d2trace.formats.passes.winograd import candidates
from d2trace.formats.torch.cpu.winograd import WinogradConv
from tests.formats.passes.graphs import saved_and_loaded


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(128, 128, 3, padding=1) for _ in range(2))
        self.predictor = nn.Conv2d(128, 5, 1)

    def forward(self, image):
        x = self.layers[1](self.layers[0](image.tanh()).relu())
        return {"y": torch.cat([x, self.predictor(x)], 1)}


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("shape", [(1, 51, 67), (30, 14, 14), (2, 101, 70), (1, 1, 2600)])
def test_torch_tiles_equal_the_convolution(shape, relu):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(200, 6, 3, padding=1), torch.randn(shape[0], 200, *shape[1:])
    with torch.no_grad():
        got, expected = WinogradConv()(x, conv.weight, conv.bias, relu), conv(x)
    expected = expected.relu() if relu else expected
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    assert not torch.equal(got, expected), "the plain convolution ran"


@pytest.mark.parametrize("format", ["graphmodule", "onnx", "openvino"])
@pytest.mark.parametrize("count, axes", [(1, [2, 3]), (2, [2, 3]), (2, [0])])
def test_a_file_gives_the_convolutions_results(format, count, axes, tmp_path):
    torch.manual_seed(0)
    module = Wide()
    run, used = saved_and_loaded(module, torch.zeros(count, 128, 14, 14), axes, format, tmp_path)
    assert "winograd" in used
    fewest = [] if format == "graphmodule" else [0]  # torch.export enforces the declared least
    for sizes in [3, *fewest, 1, 20] if axes == [0] else [(1, 1), (37, 50), (6, 13)]:
        x = torch.randn(sizes, 128, 14, 14) if axes == [0] else torch.randn(count, 128, *sizes)
        torch.testing.assert_close(run(x), module(x)["y"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("format", ["graphmodule", "onnx"])
def test_it_can_be_switched_off(format, tmp_path):
    example = torch.zeros(2, 128, 14, 14)
    _, used = saved_and_loaded(Wide(), example, [2, 3], format, tmp_path, skip=["winograd"])
    assert "winograd" not in used


@pytest.mark.parametrize("need_weights", [True, False])
def test_layers_before_attention_stay_direct(need_weights):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = (torch.nn.Conv2d(128, 128, 3, padding=1) for _ in range(2))
            self.attention = torch.nn.MultiheadAttention(128, 2)

        def forward(self, x):
            rows = self.before(x).flatten(2).permute(2, 0, 1)
            rows = self.attention(rows, rows, rows, need_weights=need_weights)[0]
            return {"y": self.after(rows.permute(1, 2, 0).reshape(x.shape))}

    graph = export_graph(Model().eval(), {"x": torch.zeros(1, 128, 2, 2)}, {"x": {}})
    assert [node.args[1].target for node in candidates(graph)] == ["after_weight"]
