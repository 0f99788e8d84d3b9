"""Transformed graphs, put back in a model."""

import copy
import io

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from detectron2.utils.events import EventStorage
from torch import nn
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_qat_fx
from torch.fx.experimental.optimization import fuse

import d2trace
from d2trace.symbolic.replace import replace_part
from d2trace.symbolic.swap import part_paths, trace_part

SMALL = {"MODEL.KEYPOINT_ON": True}


def twins(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return copy.deepcopy(model), torch.load(file, weights_only=False)


def losses(model, batch):
    torch.manual_seed(0)
    with EventStorage():
        return model.train()(batch)


def fields(model, batch):
    with torch.no_grad():
        found = model.eval()(batch)[0]["instances"]
    assert len(found)
    return found.scores, found.pred_masks, found.pred_keypoints


@pytest.mark.parametrize("traced_in", [False, True])
def test_plain_graphs_of_every_part_serve_both_modes(tiny, traced_in):
    model, batch = tiny.model(**SMALL).train(traced_in), tiny.batch()
    eager = copy.deepcopy(model)
    for path in list(part_paths(model))[traced_in:]:  # The backbone takes longest: once will do.
        part = trace_part(model, path)
        replace_part(model, path, torch.fx.GraphModule(part, part.graph))
    assert isinstance(model.backbone, Backbone)
    assert model.backbone.output_shape() == eager.backbone.output_shape()
    for twin in (model, *twins(model)):
        torch.testing.assert_close(losses(twin, batch), losses(eager, batch), rtol=0, atol=0)
        torch.testing.assert_close(fields(twin, batch), fields(eager, batch), rtol=0, atol=0)
    model.roi_heads.box_predictor.test_score_thresh = 1.0
    assert not len(model(batch)[0]["instances"])


@pytest.mark.skipif(torch.__version__ < "2.0", reason="its convert_fx goes by the graph's class")
def test_quantization_aware_training_of_heads(tiny):
    model, batch = tiny.model(**SMALL).eval(), tiny.batch()
    mapping = get_default_qat_qconfig_mapping(torch.backends.quantized.engine)
    heads = model.roi_heads
    parts = {"box_predictor": heads.box_predictor, "mask_head": heads.mask_head.layers}
    parts["keypoint_head"] = heads.keypoint_head
    mapping.set_object_type(nn.ConvTranspose2d, None)
    for name, part in parts.items():
        prepared = prepare_qat_fx(fuse(d2trace.symbolic_trace(part)).train(), mapping, ())
        assert replace_part(model, f"roi_heads.{name}", prepared) is getattr(heads, name)
    sum(losses(model, batch).values()).backward()
    assert all(weight.grad.any() for weight in heads.mask_head.parameters())
    model.apply(torch.ao.quantization.disable_observer)
    simulated = fields(model, batch)
    for twin in twins(model):
        torch.testing.assert_close(fields(twin, batch), simulated, rtol=0, atol=0)
        for name in parts:
            replace_part(twin, f"roi_heads.{name}", convert_fx(getattr(twin.roi_heads, name)))
    assert isinstance(twin.roi_heads.mask_head.predictor, torch.ao.nn.quantized.Conv2d)
    converted = fields(twin, batch)
    torch.testing.assert_close(converted[0], simulated[0], rtol=0, atol=0.02)
    for again in twins(twin):
        torch.testing.assert_close(fields(again, batch), converted, rtol=0, atol=0)


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.live = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        self.register_buffer("prior", torch.tensor(2.0))

    def forward(self, x):
        return self.live(self.frozen(x))

    def output_shape(self):
        return ShapeSpec(channels=self.live.num_features)

    def losses(self):
        return self.prior * self.live.weight.sum()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="needs torch.export's free sizes")
def test_an_exported_graph_follows_modes_and_frozen_norms_stay_frozen():
    model, x = nn.Sequential(Stem()), torch.rand(2, 3, 4, 4) + 5
    model[0].frozen.eval()
    eager = copy.deepcopy(model)
    replace_part(model, "0", torch.export.export(model[0], (x,)).module())
    assert model[0].output_shape().channels == 3 and model[0].losses() == 6
    for twin in twins(model.eval()):
        expected = copy.deepcopy(eager)
        assert torch.equal(twin.train()(x), expected(x))
        assert torch.equal(twin.eval()(x), expected.eval()(x))


class Noisy(nn.Module):
    def forward(self, x):
        return x * 2 + torch.rand_like(x) if self.training else x * 2


def test_a_graph_of_one_mode_is_not_silently_run_in_the_other():
    def model_traced_in(mode):
        model = nn.Sequential(Noisy()).train(mode)
        replace_part(model, "0", torch.fx.symbolic_trace(model[0]).train(not mode))
        return model

    with pytest.raises(d2trace.InputError, match="for training, and the model is evaluating"):
        model_traced_in(True).eval()(torch.ones(1))
    with pytest.warns(UserWarning, match="for evaluation"):
        assert model_traced_in(False).train()(torch.ones(1)) == 2


def test_hooks_and_edits_are_kept_and_other_modules_refused():
    model, x = nn.Sequential(Stem()).eval(), torch.rand(2, 3, 4, 4)
    model[0].register_forward_hook(lambda module, args, result: result + 1)
    expected = model(x)
    replace_part(model, "0", torch.fx.symbolic_trace(model[0]))
    assert torch.equal(model(x), expected) and model[0].losses() == 6

    model = nn.Sequential(Stem()).eval()
    part = d2trace.symbolic_trace(model[0])
    first, *_, output = part.graph.nodes
    output.args = (first,)
    replace_part(model, "0", part)
    assert model(x) is x
    with pytest.raises(d2trace.InputError, match="GraphModule"):
        replace_part(model, "0", Stem())
