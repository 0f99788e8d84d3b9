import shutil
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import d2trace
from d2trace.cli.main import main
from d2trace.models import running
from d2trace.workflows.inspection import picture
from d2trace.workflows.inspection.flops import count_flops
from d2trace.workflows.inspection.layer_graph import LayerGraph, follow, pass_on
from d2trace.workflows.inspection.run import inspect_model


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.left, self.right = nn.Linear(4, 6), nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x):
        a, b = self.first(x).view(-1, 1, 6).permute(1, 0, 2).chunk(2, dim=2)
        a, b = torch.broadcast_tensors(self.left(a), self.right(b))
        return torch.cat([a, b]).erf()


def edges(graph):
    def name(step):
        return step.path if step.kind and step.path else step.kind or "+".join(step.operators)

    return {(name(source), name(step)) for step in graph.steps for source in step.inputs}


def test_forward_only_operators_pass_on_their_producer():
    model = Forked()
    graph = follow(model, model, torch.ones(5, 4), forward_only=["broadcast_tensors", "erf"])
    assert edges(graph) == {
        ("input", "first"),
        ("first", "left"),
        ("first", "right"),
        ("left", "cat"),
        ("right", "cat"),
        ("cat", "output"),
    }
    assert pass_on("example", ["a", "b"], 2) == ["a", "b"]


@pytest.mark.parametrize(
    "name, message",
    [("cat", "cat cannot .* 2 inputs and 1 outputs"), ("viwe", "'viwe' is neither")],
)
def test_an_operator_that_cannot_be_forward_only_is_named(name, message):
    model = Forked()
    with pytest.raises(d2trace.InputError, match=message):
        follow(model, model, torch.ones(5, 4), forward_only=[name])
    assert not model.first._forward_hooks


def test_flops_have_a_total_and_what_it_leaves_out():
    model = Forked()
    flops = count_flops(model, model, torch.ones(5, 4))
    assert flops.by_module["first"] == 5 * 4 * 6
    assert flops.total == 5 * 4 * 6 + 2 * 5 * 3 * 2
    assert flops.uncounted["aten::erf"] == 1


def test_every_layer_of_mask_rcnn_is_connected():
    model = d2trace.build_model("demo")
    graph = follow(model, lambda x: running.run_network(model, x), torch.rand(3, 64, 64) * 255)
    assert all(step.inputs for step in graph.steps[1:])
    assert {("backbone.fpn_output2", "roi_heads.mask_pooler")} <= edges(graph)


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
def test_names_stay_text(tmp_path):
    name = '<b>"x"</b> &lt; \\N ]; é'
    model = nn.Sequential()
    model.add_module(name, type(name + "\\", (nn.ReLU,), {})())
    picture.draw(follow(model, model, torch.ones(1)), tmp_path / "graph.svg")
    texts = [text.text for text in ElementTree.parse(tmp_path / "graph.svg").findall(".//{*}text")]
    assert name in texts and name + "\\" in texts


def test_a_picture_replaces_only_an_earlier_one_that_is_unedited(tmp_path):
    file, graph = tmp_path / "layers.dot", LayerGraph([], {})
    for _ in range(2):
        picture.draw(graph, file)
    file.write_text(edited := file.read_text() + "// mine")
    with pytest.raises(d2trace.InputError, match="did not write it"):
        picture.draw(graph, file)
    assert file.read_text() == edited


def test_command(tmp_path, capsys):
    assert main(["inspect", "--config", "demo", "--graph", str(tmp_path / "graph.dot")]) == 0
    printed = capsys.readouterr().out
    row = next(line.split() for line in printed.splitlines() if "box_head.fc1" in line)
    assert row[1:6] == ["Linear", "100x64", "1", "100.42K", "10.04M"]
    assert row[6].startswith("box_head.py:")
    assert "torchvision::roi_align" in printed
    assert "mask_pooler" in (tmp_path / "graph.dot").read_text()
    assert main(["inspect", "--config", "demo", "--graph", "graph.txt"]) == 2


def test_the_function_leaves_a_live_model_as_it_was():
    model = d2trace.build_model("demo", overrides=["INPUT.MIN_SIZE_TEST", 64]).train()
    inspection = inspect_model(model, depth=1)
    assert inspection.flops.by_module["backbone"] > 0 and "roi_heads" in str(inspection)
    assert all(module.training for module in model.modules())
    with pytest.raises(d2trace.InputError, match="Pass weights to build_model"):
        inspect_model(model, weights="other.pth", ema=False)
