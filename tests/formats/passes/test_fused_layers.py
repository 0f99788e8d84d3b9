"""A fused sum may reuse its operand's memory, so each case has another reader of that operand."""

import pytest
import torch
from torch import nn

from tests.formats.passes.graphs import saved_and_loaded


def residual(m, x):
    shortcut = m.a(x)
    return (m.c(m.b(x).relu_()).add_(shortcut)).relu_()


def shortcut_is_read_later(m, x):
    shortcut = m.a(x)
    return m.c((m.b(x) + shortcut).relu()) * shortcut


def shortcut_is_convolved_later(m, x):
    shortcut = m.a(x)
    return (m.b(x) + shortcut) * m.c(shortcut)


def shortcut_is_the_layers_input(m, x):
    shortcut = m.a(x)
    return m.b(shortcut) + shortcut


def sum_is_written_into_the_shortcut(m, x):
    shortcut = m.a(x)
    alias = shortcut[:, :]
    shortcut += m.b(x)
    return alias * 2


def result_is_read_before_its_relu(m, x):
    result = m.a(x)
    return result.relu() - result


def sum_broadcasts(m, x):
    means = m.a(x).mean((2, 3), keepdim=True)
    return m.b(x) + means


def linear_layer(m, x):
    return m.wide(m.a(x).mean((2, 3))).relu()


class Layers(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(16, 16, k, padding=k // 2) for k in (1, 3, 1))
        self.wide, self.wiring = nn.Linear(16, 4096), wiring

    def forward(self, image):
        return {"y": self.wiring(self, image)}


@pytest.mark.parametrize(
    "wiring",
    [
        residual,
        shortcut_is_read_later,
        shortcut_is_convolved_later,
        shortcut_is_the_layers_input,
        sum_is_written_into_the_shortcut,
        result_is_read_before_its_relu,
        sum_broadcasts,
        linear_layer,
    ],
)
def test_results_stay_the_same(wiring, tmp_path):
    torch.manual_seed(0)
    module = Layers(wiring)
    run, used = saved_and_loaded(module, torch.zeros(2, 16, 8, 9), [2, 3], "graphmodule", tmp_path)
    # Changing the layout would part a tensor from its view, so that graph is left as it is.
    assert "fused_layers" in used or wiring is sum_is_written_into_the_shortcut
    for size in (11, 7), (1, 1):
        x = torch.randn(2, 16, *size)
        torch.testing.assert_close(run(x), module(x)["y"], atol=1e-5, rtol=0)
