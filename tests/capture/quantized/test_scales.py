"""Each kind of quantized module reaches a file with its own scales, and runs there in int8."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx
from torch.nn import functional as F

import d2trace
from d2trace.capture.quantized.observers import freeze_scales, is_fake_quantizer
from d2trace.capture.quantized.simulate import is_quantized
from d2trace.capture.transformed import make_traceable
from d2trace.models.copies import cpu_copy
from tests.capture.quantized.recipes import RECIPES, by_fx
from tests.formats.passes.graphs import saved


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.inner, self.last = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 4, 1)
        nn.init.normal_(self.stem[1].weight), nn.init.normal_(self.stem[1].bias, std=0.1)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 2)
        return self.last(F.interpolate(F.relu(x + self.inner(x)), scale_factor=2.0))


class Holder(nn.Module):
    def __init__(self, graph):
        super().__init__()
        self.block = nn.Identity()
        d2trace.replace_part(self.eval(), "block", graph)

    def forward(self, image):
        return {"y": self.block(image)}


def quantized(recipe):
    torch.manual_seed(0)
    model = Holder(RECIPES[recipe](Block(), torch.randn(4, 3, 16, 16)))
    freeze_scales(model)
    return model


def in_float(model):
    make_traceable(twin := cpu_copy(model).requires_grad_(False))
    return twin


def activation_scales(model):
    """Read as a user would, from the state or the code."""
    if found := [one.scale for one in model.modules() if is_fake_quantizer(one)]:
        return [float(scale) for scale in found if scale.numel() == 1]
    nodes = [node for node in model.block.graph.nodes if ".quantize_per_tensor" in str(node.target)]
    state = {k: v for k, v in model.state_dict().items() if "scale" in k and "weight_" not in k}
    return [node.args[1] for node in nodes] or [float(scale) for scale in state.values()]


@pytest.mark.parametrize(
    "recipe, format",
    [pytest.param(one, "onnx", marks=[pytest.mark.slow] * ("x86" in one)) for one in RECIPES]
    + [("fx", "openvino"), ("pt2e", "openvino")],
)
def test_the_file_rounds_as_the_model_does(recipe, format, tmp_path):
    model = quantized(recipe)
    x = torch.randn(1, 3, 30, 22) * 2  # beyond the trained range, so that its ends count
    expected, twin = model(x)["y"].detach(), in_float(model)
    assert is_quantized(model)
    load, used = saved(twin, x, [], format, tmp_path, precision="int8", quantized=True)
    step = (expected.max() - expected.min()) / 100
    for found in (twin(x)["y"], load()(x)["y"]):
        assert (found - expected).abs().max() < 3 * step
        assert (found - expected).abs().mean() < step / 5
    assert ("fold_int8_weights" in used) == recipe.endswith("with norms")
    if format != "onnx":
        return
    graph = onnx.load(tmp_path / "model.onnx").graph
    stored = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    scales = {float(stored[n.input[1]]) for n in graph.node if n.op_type == "QuantizeLinear"}
    assert scales == {float(np.float32(scale)) for scale in activation_scales(model)}
    assert {array.dtype for array in stored.values() if array.ndim == 4} == {np.dtype("int8")}

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    run = [node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node]
    # torchao's quantizer for x86 leaves the other two results in float.
    assert run.count("QLinearConv") == (1 if "x86" in recipe else 3)


def test_the_guards_of_an_exported_part_hold_in_the_file(tmp_path):
    x, free = torch.rand(8) + 1, {0: torch.export.Dim("length", min=4, max=10)}
    model = Holder(torch.export.export(nn.Tanh(), (x,), dynamic_shapes=(free,)).module())
    # As in a detector, the part's sizes are computed.
    model.block.register_forward_pre_hook(lambda _, args: args[0][args[0] > 0])
    run = saved(in_float(model), x, [0], "onnx", tmp_path)[0]()
    torch.testing.assert_close(run(x[:5]), model(x[:5]))
    for refusing in (model, run):
        with pytest.raises(Exception, match="Guard failed"):
            refusing(torch.ones(11))


def test_observers_that_only_look_are_no_quantization():
    x, mapping = torch.randn(2, 3, 8, 8), quantization.get_default_qconfig_mapping()
    looking = Holder(prepare_fx(Block().eval(), mapping, (x,)))
    switched_off = quantized("fx").apply(quantization.disable_fake_quant)
    for model in (looking, switched_off):
        assert not is_quantized(model)
        torch.testing.assert_close(in_float(model)(x), model(x))


def converted(module, config):
    x = torch.randn(2, 4)
    prepared = prepare_fx(module.eval(), quantization.QConfigMapping().set_global(config), (x,))
    prepared(x)
    return Holder(convert_fx(prepared))


def unseen():
    model = Holder(by_fx(Block(), torch.randn(2, 3, 8, 8)))
    model.block.activation_post_process_0.activation_post_process.reset_min_max_vals()
    return model


def sixteen_bits():
    rounding = quantization.FakeQuantize(quant_min=0, quant_max=65535, dtype=torch.int32)
    rounding(torch.randn(5))
    return nn.Sequential(rounding)


@pytest.mark.parametrize(
    "make, cause",
    [
        (unseen, "activation_post_process_0 has seen no data"),
        (sixteen_bits, "do not fit in 8 bits"),
        (
            lambda: converted(nn.Sequential(nn.Linear(4, 4)), quantization.default_dynamic_qconfig),
            "DynamicQuantizedLinear",
        ),
        (
            lambda: converted(
                nn.Sequential(nn.Linear(4, 4), nn.ELU()), quantization.default_qconfig
            ),
            "ELU",
        ),
    ],
)
def test_other_kinds_are_refused_by_name(make, cause):
    model = make()
    freeze_scales(model)
    with pytest.raises(d2trace.InputError, match=cause):
        in_float(model)
