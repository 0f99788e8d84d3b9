"""A `.pt2` opens and finds the same whichever private part of torch is gone or has changed."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from d2trace.tracing import torch_private
from d2trace.tracing.torch_private import onednn, patches
from tests.formats.passes.graphs import saved

# The modules on the way to a tuned graph, which each case imports afresh.
OURS = ("formats.torch.cpu", "capture.graph")
PRIVATE_IMPORTS = ["enable_python_dispatcher", "TrainingIRVerifier", "pytree"]
FOR_TORCHS_READER = ["constrain_range_for_size", "suggest_memory_format"]
OPERATORS = [
    "_convolution_pointwise",
    "_convolution_pointwise_",
    "_linear_pointwise",
    "_reorder_convolution_weight",
]
needs_onednn = pytest.mark.skipif(not onednn.has_onednn(), reason="this torch has no oneDNN")


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(128, 128, 3, padding=1)

    def forward(self, image):
        return {"y": self.conv(image).relu()}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    torch.manual_seed(0)
    module, x, folder = Wide(), torch.randn(1, 128, 50, 50), tmp_path_factory.mktemp("wide")
    load, used = saved(module, torch.zeros(1, 128, 9, 9), [2, 3], "graphmodule", folder)
    assert {"winograd", "fused_layers"} <= used
    stock = load(stock=True)(x)["y"]
    torch.testing.assert_close(stock, module(x)["y"], atol=1e-4, rtol=0)
    return SimpleNamespace(load=load, x=x, stock=stock)


@pytest.fixture
def runs_stock(wide, caplog, request):
    def check():
        assert torch.equal(wide.load(identity=request.node.name)(wide.x)["y"], wide.stock)
        (note,) = (one.getMessage() for one in caplog.records if one.name == "d2trace")
        assert note.startswith("note: ") and "the stock graph runs" in note

    return check


@needs_onednn
def test_with_nothing_hidden_the_graph_is_tuned(wide, caplog):
    found = wide.load()(wide.x)["y"]
    torch.testing.assert_close(found, wide.stock, atol=1e-4, rtol=0)
    assert not torch.equal(found, wide.stock) and "note:" not in caplog.text


@pytest.mark.parametrize("name", PRIVATE_IMPORTS + FOR_TORCHS_READER)
def test_a_missing_import(name, runs_stock, monkeypatch):
    """It is hidden from d2trace alone, since torch's own code would have moved with it."""
    if name in FOR_TORCHS_READER:
        monkeypatch.setattr("d2trace.formats.torch.quick_reader._SCHEMA", 7)
    for loaded in [one for one in sys.modules if one.removeprefix("d2trace.").startswith(OURS)]:
        parent, _, child = loaded.rpartition(".")
        if parent in sys.modules:
            monkeypatch.delattr(sys.modules[parent], child, raising=False)
        monkeypatch.delitem(sys.modules, loaded)
    monkeypatch.setitem(torch_private.NAMES, name, "torch:moved")
    runs_stock()


@needs_onednn
def test_a_later_schema_is_read_by_torch_and_still_tuned(wide, caplog, monkeypatch):
    tuned = wide.load()(wide.x)["y"]
    monkeypatch.setattr("d2trace.formats.torch.quick_reader._SCHEMA", 7)
    assert torch.equal(wide.load(identity="later")(wide.x)["y"], tuned)
    assert "note:" not in caplog.text


@needs_onednn
def test_fused_layers_work_in_each_type_that_this_cpu_has():
    for dtype in onednn.fast_types():
        onednn.check_operators(dtype)
        x, weight = torch.randn(1, 4, 3, 3, dtype=dtype), torch.ones(4, 2, 1, 1, dtype=dtype)
        found = onednn.convolution(x, weight, groups=2, relu=True, plus=x)
        torch.testing.assert_close(found, (torch.conv2d(x, weight, groups=2) + x).relu())


def test_a_missing_patch_target(runs_stock, monkeypatch):
    monkeypatch.setattr("d2trace.formats.torch.quick_reader._SCHEMA", 7)
    monkeypatch.setattr(patches, "SHAPE_RULES", patches.SHAPE_RULES._replace(names="renamed"))
    runs_stock()


@needs_onednn
@pytest.mark.parametrize("change", ["missing", "other results"])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_private_operator(name, change, runs_stock, monkeypatch):
    operators = {one: getattr(torch.ops.mkldnn, one) for one in OPERATORS}
    stock = operators.pop(name)

    def changed(first, *others):
        return stock(first * 2, *others)

    changed.binary = changed
    operators |= {} if change == "missing" else {name: changed}
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**operators))
    runs_stock()
