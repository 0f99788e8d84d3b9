import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from d2trace import assert_fx_safe, is_fx_tracing
from d2trace.tracing.torch_private.modes import choose_probe

needs_export = pytest.mark.skipif(torch.__version__ < "2.5", reason="needs non-strict torch.export")


class Reporter(nn.Module):
    def forward(self, x):
        return x + 1 if is_fx_tracing() else x + 0


def test_true_under_symbolic_tracing_and_silent(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch"), "propagate", True)
    assert torch.fx.symbolic_trace(Reporter())(torch.zeros(1)) == 1
    assert not caplog.records


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda m, x: m, id="eager"),
        pytest.param(lambda m, x: torch.jit.script(m), id="script"),
        pytest.param(torch.jit.trace, id="trace"),
        pytest.param(
            lambda m, x: torch.export.export(m, (x,), strict=False).module(),
            id="export",
            marks=needs_export,
        ),
        pytest.param(
            lambda m, x: torch.compile(m, backend="eager", fullgraph=True),
            id="compile",
            marks=pytest.mark.skipif(torch.__version__ < "2.1", reason="needs torch.compile"),
        ),
    ],
)
def test_false_everywhere_else(convert):
    assert convert(Reporter(), torch.zeros(1))(torch.zeros(1)) == 0


def test_probe_follows_what_torch_has():
    fx = SimpleNamespace(_orig_module_call=nn.Module.__call__)
    assert choose_probe(fx)() is False
    fx._orig_module_call = None
    assert choose_probe(fx)() is True
    fx._is_fx_tracing_flag = False
    assert choose_probe(fx)() is False
    fx.is_fx_symbolic_tracing = lambda: True
    assert choose_probe(fx)() is True


def test_text_is_read_in_the_callers_frame():
    limit = 3  # noqa: F841
    assert_fx_safe("all(n < limit for n in range(3))", "holds")
    with pytest.raises(AssertionError, match="too small"):
        assert_fx_safe("limit > 3", "too small")


@pytest.mark.parametrize(
    "text",
    [
        "x.size(0) == 2",
        "x.dim() == 1 and len(x) == 2",
        "isinstance(x, torch.Tensor) and x.numel() == 2",
    ],
)
def test_text_stays_in_an_fx_graph(text):
    def function(x):
        assert_fx_safe(text, "needs two")
        return x * 2

    traced = torch.fx.symbolic_trace(function)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert traced(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(AssertionError, match="needs two"):
        traced(torch.ones(3))


class Checked(nn.Module):
    def forward(self, x):
        assert_fx_safe(x.size(0) <= 4, "too long")
        assert_fx_safe((x > 0).all(), "not positive")
        return x * 2


def export(module):
    size = {"x": {0: torch.export.Dim.AUTO}}
    return torch.export.export(module, (torch.ones(3),), dynamic_shapes=size, strict=False).module()


@pytest.mark.parametrize(
    "convert",
    [
        lambda m: m,
        torch.fx.symbolic_trace,
        torch.jit.script,
        pytest.param(export, marks=needs_export),
    ],
)
def test_conditions_stay_in_the_graph(convert):
    module = convert(Checked())
    assert module(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(Exception, match="not positive"):
        module(-torch.ones(2))
    with pytest.raises(Exception, match="too long|<= 4"):
        module(torch.ones(5))


def test_works_without_detectron2():
    code = """
import sys
sys.modules["detectron2"] = None
import torch, d2trace
d2trace.assert_fx_safe(not d2trace.is_fx_tracing(), "eager")
print(d2trace.symbolic_trace(torch.nn.Sequential(torch.nn.ReLU()))(-torch.ones(1)).item())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "0.0"
