"""Tools that others wrote for torch.fx, on a traced FPN backbone."""

import pytest
import torch
from detectron2.utils.events import EventStorage
from torch import nn
from torch.ao import quantization
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx, prepare_qat_fx
from torch.fx.experimental.optimization import fuse
from torchvision.models.feature_extraction import create_feature_extractor

import d2trace


@pytest.fixture
def model(tiny):
    return tiny.model().eval()


@pytest.fixture
def x():
    return torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


def count(module, cls):
    called = [node.target for node in module.graph.nodes if node.op == "call_module"]
    return sum(isinstance(module.get_submodule(path), cls) for path in called)


def relative_error(found, expected):
    assert found.keys() == expected.keys()
    return max((found[k] - expected[k]).norm() / expected[k].norm() for k in expected)


def test_conv_bn_fusion(model, x):
    traced = d2trace.symbolic_trace(model.backbone)
    fused = fuse(traced)
    assert (count(traced, nn.BatchNorm2d), count(fused, nn.BatchNorm2d)) == (52, 0)
    assert relative_error(fused(x), model.backbone(x)) < 1e-5


def test_create_feature_extractor(model, x):
    traced = d2trace.symbolic_trace(model.backbone)
    extractor = create_feature_extractor(traced, {"fpn_output3": "p3"})
    for mode in (True, False):  # Frozen norms must stay frozen in the other tool's module too.
        torch.testing.assert_close(extractor.train(mode)(x), {"p3": model.backbone(x)["p3"]})


def test_post_training_quantization(model, x):
    mapping = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    expected = model.backbone(x)
    prepared = prepare_fx(d2trace.symbolic_trace(model.backbone), mapping, (x,))
    prepared(x)
    quantized = convert_fx(prepared)
    assert count(quantized, torch.ao.nn.quantized.Conv2d) == 60
    assert 0 < relative_error(quantized(x), expected) < 0.15


def test_quantization_with_a_norm_that_cannot_be_folded(tiny, x):
    backbone = tiny.model(**{"MODEL.FPN.NORM": "GN", "MODEL.FPN.OUT_CHANNELS": 32}).backbone.eval()
    mapping = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    mapping.set_module_name_regex("fpn_.*", None)  # As docs/parts.md says.
    prepared = prepare_fx(d2trace.symbolic_trace(backbone), mapping, (x,))
    prepared(x)
    quantized = convert_fx(prepared)
    assert count(quantized, torch.ao.nn.quantized.Conv2d) == 52
    assert 0 < relative_error(quantized(x), backbone(x)) < 0.5


def test_quantization_aware_training(model, tiny):
    """The first release's recipe."""
    batch, eager = tiny.batch(), model.backbone
    x = model.preprocess_image(batch).tensor

    def with_interface(graph):
        for name in ("output_shape", "size_divisibility", "padding_constraints"):
            setattr(graph, name, getattr(eager, name, None))
        return graph

    folded = fuse(d2trace.symbolic_trace(eager.eval())).train()
    mapping = quantization.get_default_qat_qconfig_mapping(torch.backends.quantized.engine)
    model.backbone = with_interface(prepare_qat_fx(folded, mapping, (x,)))

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    weight = model.backbone.fpn_output2.weight
    before = weight.detach().clone()
    with EventStorage():
        for _ in range(3):
            optimizer.zero_grad()
            sum(model.train()(batch).values()).backward()
            optimizer.step()
    assert weight.isfinite().all() and not torch.equal(weight, before)

    simulated = model.backbone.eval()(x)
    model.backbone = with_interface(convert_fx(model.backbone))
    assert count(model.backbone, torch.ao.nn.quantized.Conv2d) == 60
    assert relative_error(model.backbone(x), simulated) < 0.15
    assert len(model.eval()(batch)[0]["instances"]) > 0
