"""A swapped model does all that the original does, with either kind of swap."""

import copy
import pickle
from functools import partial, wraps

import pytest
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import FPN, ResNet
from detectron2.modeling.backbone.resnet import BottleneckBlock
from detectron2.modeling.roi_heads import mask_head
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import update_bn_stats
from torch import nn
from torch.utils.checkpoint import checkpoint

import d2trace

IS_NEW = torch.__version__ >= "2.5"
new_torch = pytest.mark.skipif(not IS_NEW, reason="needs torch 2.5")


@pytest.fixture(params=[False, pytest.param(True, marks=new_torch)], ids=["plain", "optimized"])
def swap(request):
    return partial(d2trace.swap_parts, paths=["backbone"], optimize=request.param)


@pytest.fixture(scope="module")
def stock(tiny):
    """In float64, where no value rounds to the other side of a ReLU."""
    return tiny.model().double().train()


@pytest.fixture
def pair(stock):
    return copy.deepcopy(stock), copy.deepcopy(stock)


def image():
    return torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0)).double()


def step(model):
    model.zero_grad(set_to_none=True)
    maps = model.backbone(image().to(model.pixel_mean))
    sum(one.square().mean() for one in maps.values()).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert all(one.any() for one in maps.values()) and len(gradients) > 10
    return maps, gradients


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-9, check_stride=False)


def watch(module, seen):
    """As users write them: without a copy, so the block's in-place sum and ReLU show."""
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0].view(2, -1)))
    module.register_forward_hook(lambda _, __, out: seen.append(out))
    module.register_forward_hook(lambda _, __, out: out.register_hook(seen.append) and None)


@pytest.mark.parametrize("when", ["before", "after"])
def test_hooks_on_inner_modules_see_the_originals_values(when, swap, pair):
    seen = [], []
    paths = ["res5.2.conv3", "res4.1", "res3", "res3.0.conv2.norm"]
    if when == "after":
        swap(pair[0])
        step(pair[0])
    for model, own in zip(pair, seen):
        for path in paths:
            watch(model.backbone.bottom_up.get_submodule(path), own)
        model.backbone.fpn_output3.register_full_backward_hook(lambda _, *g, own=own: own.append(g))
    if when == "before":
        swap(pair[0])
    assert_alike(*map(step, pair))
    assert len(seen[0]) == 3 * len(paths) + 1
    assert_alike(*seen)


@pytest.mark.parametrize("training", [False, True])
def test_grad_cam_gives_the_originals_map(training, swap, pair):
    def grad_cam(model):
        kept, layer = {}, model.backbone.bottom_up.res5[2].conv3
        hooks = [
            layer.register_forward_hook(lambda _, __, out: kept.update(maps=out)),
            layer.register_forward_hook(
                lambda _, __, out: out.register_hook(lambda g: kept.update(gradient=g)) and None
            ),
        ]
        model.train(training).backbone(image())["p5"].square().sum().backward()
        for hook in hooks:
            hook.remove()
        return (kept["gradient"].mean((2, 3), keepdim=True) * kept["maps"]).sum(1).relu()

    swap(pair[0])
    assert grad_cam(pair[1]).any()
    assert_alike(*map(grad_cam, pair))
    assert_alike(*map(step, pair))


def test_a_hook_for_all_modules_sees_each_call(swap, pair):
    swap(pair[0])
    seen = []
    with nn.modules.module.register_module_forward_hook(
        lambda m, *_: seen.append(type(m).__name__)
    ):
        assert_alike(*map(step, pair))
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :] and "BottleneckBlock" in seen


def test_parts_and_blocks_keep_their_classes(swap, pair):
    swap(pair[0])
    body = pair[0].backbone.bottom_up
    assert isinstance(pair[0].backbone, FPN) and isinstance(pair[0].backbone, torch.fx.GraphModule)
    assert [type(m) for m in body.modules()] == [
        type(m) for m in pair[1].backbone.bottom_up.modules()
    ]
    assert type(body) is ResNet and type(body.res4[0].conv1) is Conv2d
    x = torch.randn(1, 16, 8, 8).double()
    assert torch.equal(body.res4[0](x), pair[1].backbone.bottom_up.res4[0](x))
    step(pair[0])
    for model in pair:
        model.backbone.bottom_up.freeze(4)
    assert_alike(*map(step, pair))
    assert body.res4[0].conv1.weight.grad is None or not body.res4[0].conv1.weight.grad.any()


def with_wrappers(model):
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

    is_block = lambda module: isinstance(module, BottleneckBlock)  # noqa: E731
    checkpoint_wrapper.apply_activation_checkpointing(model, check_fn=is_block)


def with_own_forwards(model):
    for block in [m for m in model.modules() if isinstance(m, BottleneckBlock)]:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


def inside_forward(model):
    for stage in model.backbone.bottom_up.stages:
        for index, block in enumerate(stage):
            stage[index] = Checkpointed(block)


def saved_values(model):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        model.backbone(image())
    return sum(sizes)


@new_torch
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("apply", [with_wrappers, with_own_forwards, inside_forward])
def test_activation_checkpointing(apply, when, swap, pair):
    whole = saved_values(pair[1])
    apply(pair[1])
    for action in [apply, swap][:: 1 if when == "before" else -1]:
        action(pair[0])
    assert_alike(*map(step, pair))
    assert saved_values(pair[0]) <= saved_values(pair[1]) * 1.05 < whole * 0.7


def test_a_whole_part_can_be_checkpointed(swap, pair):
    swap(pair[0])
    backbone = pair[0].backbone
    backbone.forward = partial(checkpoint, backbone.forward, use_reentrant=False)
    assert_alike(*map(step, pair))


def test_norms_can_be_converted_and_measured(swap, tiny):
    model = tiny.model(**{"MODEL.RESNETS.NORM": "BN", "MODEL.FPN.NORM": "BN"}).double().train()
    pair = model, copy.deepcopy(model)
    swap(model)
    for one in pair:
        update_bn_stats(one.backbone, iter([image(), image() * 2]), 2)
    assert_alike(*(one.state_dict() for one in pair))
    synced = [nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(one)) for one in pair]
    kinds = [[type(m).__name__ for m in one.modules()] for one in synced]
    assert kinds[0] == kinds[1] and {"SyncBatchNorm", "FrozenBatchNorm2d"} <= set(kinds[0])
    for one in pair:
        FrozenBatchNorm2d.convert_frozen_batchnorm(one)
    assert_alike(*map(step, pair))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_an_averaged_copy_has_its_own_weights_and_keeps_changes(duplicate, swap, pair):
    swap(pair[0])
    step(pair[0])
    for model in pair:
        model.backbone._fuse_type = "avg"
    copies = list(map(duplicate, pair))
    with torch.no_grad():
        for value in (value for one in copies for value in one.state_dict().values()):
            value.mul_(0.9)
    assert_alike(*map(step, copies))
    assert not copies[0].backbone._is_edited and not duplicate(copies[0].eval()).backbone._is_edited
    assert_alike(*map(step, pair))


def test_autocast(swap, pair):
    pair = [model.float() for model in pair]
    swap(pair[0])
    exact = step(pair[1])[1]["backbone.bottom_up.res4.0.conv2.weight"].clone()
    errors = []
    for model in pair:
        with torch.autocast("cpu", torch.bfloat16):
            maps, gradients = step(model)
        assert maps["p3"].dtype == torch.bfloat16
        errors.append((gradients["backbone.bottom_up.res4.0.conv2.weight"] - exact).norm())
    assert 0 < errors[0] <= 2 * errors[1] < exact.norm()


@new_torch
def test_a_whole_step_under_autocast(swap, pair, tiny):
    pair, batch, gradients = [model.float() for model in pair], tiny.batch(), []
    swap(pair[0], paths=None)
    for model in pair:
        torch.manual_seed(0)
        with EventStorage(), torch.autocast("cpu", torch.bfloat16):
            losses = model(batch)
        losses["loss_rpn_cls"].backward(retain_graph=True)
        gradients.append(model.proposal_generator.rpn_head.conv.weight.grad.clone())
        sum(losses.values()).backward()
    assert (gradients[0] - gradients[1]).norm() < 0.1 * gradients[1].norm()
    assert pair[0].roi_heads.mask_head.predictor.weight.grad.any()


def halved(self, x):
    return self.conv1(x)[:, :, ::2, ::2] / 2


CHANGES = {
    "a setting": lambda backbone, _: setattr(backbone, "_fuse_type", "avg"),
    "a list, in place": lambda backbone, _: backbone._out_features.reverse(),
    "a block less": lambda backbone, _: backbone.bottom_up.res4.__delitem__(5),
    "another block": lambda backbone, _: backbone.bottom_up.res4.__setitem__(2, nn.Tanh()),
    "an activation": lambda backbone, _: setattr(backbone.fpn_output3, "activation", torch.tanh),
    "a hook's result": lambda b, _: b.bottom_up.res3.register_forward_hook(lambda *a: a[2] * 2),
    "a class": lambda b, patch: patch.setattr(type(b.bottom_up.stem), "forward", halved),
    "the norm's class": lambda _, patch: patch.setattr(
        FrozenBatchNorm2d, "forward", lambda _, x: x / 2
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_followed(change, swap, pair, monkeypatch):
    swap(pair[0])
    before = step(pair[0])[0]["p3"]
    for model in pair:
        CHANGES[change](model.backbone, monkeypatch)
    found, expected = map(step, pair)
    assert_alike(found, expected)
    assert before.shape != found[0]["p3"].shape or not torch.allclose(before, found[0]["p3"])


def test_a_patched_loss_and_other_arguments_are_followed(swap, pair, tiny, monkeypatch):
    pair = [model.float() for model in pair]
    swap(model := pair[0], paths=None)
    monkeypatch.setattr(mask_head, "mask_rcnn_loss", lambda logits, *_: logits.new_tensor(7.0))
    with EventStorage():
        assert model(tiny.batch())["loss_mask"] == 7
    two = [torch.randn(1, 8, 4, 4)] * 2
    torch.testing.assert_close(*(one.proposal_generator.rpn_head(two) for one in pair))


def test_the_graph_is_what_runs_until_the_module_changes(pair, monkeypatch):
    d2trace.swap_parts(model := pair[0], ["backbone.bottom_up.res3"])
    calls, stage = [], model.backbone.bottom_up.res3
    run = type(stage)._run_graph
    monkeypatch.setattr(type(stage), "_run_graph", lambda *args: calls.append(1) or run(*args))
    hook = stage[0].register_forward_hook(lambda *_: None)
    step(model)
    assert not calls
    hook.remove()
    assert_alike(*map(step, pair))
    assert calls == [1]


@pytest.mark.parametrize(
    "change", ["a setting", "a block less", "another block", "a hook's result"]
)
def test_an_edited_graph_refuses_a_change_that_it_would_miss(change, swap, pair):
    swap(model := pair[0])
    relu = next(node for node in model.backbone.graph.nodes if "relu" in str(node.target))
    relu.target, relu.kwargs = torch.tanh, {}
    model.backbone.recompile()
    seen = []
    model.backbone.fpn_output3.register_forward_hook(lambda *args: seen.append(args[2]))
    assert not torch.allclose(step(model)[0]["p3"], step(pair[1])[0]["p3"]) and len(seen) == 1
    CHANGES[change](model.backbone, None)
    seen.clear()
    for one in (model, copy.deepcopy(model)):
        with pytest.raises(d2trace.InputError, match="was edited, and cannot follow"):
            step(one)


def test_an_inner_part_can_be_swapped_edited_and_sliced(swap, pair):
    swap(model := pair[0])
    swap(model, paths=["backbone.bottom_up.res3"])
    stage, x = model.backbone.bottom_up.res3, torch.randn(1, 8, 8, 8).double()
    assert torch.equal(stage[:2](x), pair[1].backbone.bottom_up.res3[:2](x))
    *_, relu, _ = stage.graph.nodes
    relu.target, relu.kwargs = torch.tanh, {}
    stage.recompile()
    assert not torch.allclose(step(model)[0]["p3"], step(pair[1])[0]["p3"])


def test_a_branch_on_a_layers_mode_is_followed(swap):
    class Asking(nn.Sequential):
        def forward(self, x):
            return self._forward(x)

        def _forward(self, x):
            return self[0](x) * (2 if self[0].training else 3)

    model, x = nn.ModuleDict({"backbone": Asking(nn.Conv2d(1, 1, 1))}), torch.rand(1, 1, 2, 2)
    swap(model)
    before = model.backbone(x)
    model.backbone[0].eval()
    torch.testing.assert_close(model.backbone(x), before * 1.5)


def test_a_function_of_the_same_name_is_an_edit(swap, pair, tiny):
    swap(model := pair[0].float(), paths=["roi_heads.mask_head"])
    head, stock = model.roi_heads.mask_head, mask_head.mask_rcnn_loss
    (node,) = (node for node in head.graph.nodes if node.target is stock)
    node.target = wraps(stock)(lambda logits, *_: logits.new_tensor(7.0))
    head.recompile()
    head.predictor.register_forward_hook(lambda *_: None)
    with EventStorage():
        assert model.eval().train()(tiny.batch())["loss_mask"] == 7


@new_torch
def test_a_swapped_part_compiles(swap, pair):
    swap(pair[0], paths=["backbone.bottom_up.res3"])
    stages = [model.backbone.bottom_up.res3 for model in pair]
    x = torch.randn(1, 8, 8, 8).double()
    assert_alike(torch.compile(stages[0], backend="eager", fullgraph=True)(x), stages[1](x))


def test_fx_tools_are_sent_to_the_graph_that_they_know(pair):
    d2trace.swap_parts(model := pair[0])
    with pytest.raises(d2trace.TraceError, match="d2trace.symbolic_trace"):
        torch.fx.symbolic_trace(model.backbone)
    flat = d2trace.symbolic_trace(model.backbone)
    d2trace.replace_part(model, "backbone", torch.fx.symbolic_trace(flat))
    assert_alike(*map(step, pair))
