"""What the tracer knows about detectron2: its leaves, and stand-ins for what FX cannot follow.

Pickled parts name the `@recorded` functions here, so those names must not change.
"""

from typing import Any

import torch
import torch.fx
from detectron2 import layers
from detectron2.layers import batch_norm
from detectron2.modeling import poolers
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from detectron2.modeling.roi_heads import FastRCNNOutputLayers, keypoint_head, mask_head
from detectron2.structures import Boxes, Instances, RotatedBoxes
from torch import nn

from d2trace.errors import InputError
from d2trace.tracing.nodes import recorded
from d2trace.tracing.patcher import Patcher, unpatched

NORMS = (layers.FrozenBatchNorm2d, layers.NaiveSyncBatchNorm)
LEAVES = (
    *NORMS,
    *filter(None, [getattr(batch_norm, "CycleBatchNormList", None)]),
    layers.ROIAlign,
    layers.ROIAlignRotated,
    layers.DeformConv,
    layers.ModulatedDeformConv,
    poolers.RoIPool,
)
# These loop over the images of a batch, whose size a graph must leave open. None has weights.
WRAPPED = (
    mask_head.mask_rcnn_loss,
    mask_head.mask_rcnn_inference,
    keypoint_head.keypoint_rcnn_loss,
    keypoint_head.keypoint_rcnn_inference,
)
_FPN_LEVELS = 5
_METHODS = ("__getattr__", "__getitem__", "__len__", "get", "get_fields", "has", "remove", "to")
_NEW, _NODE = "_made_in_forward", "_traced_as"  # Attributes of Instances during a trace.


def list_lengths(module: nn.Module) -> dict[str, int]:
    """The usual length of each list argument. The graph checks it, so none is taken on trust."""
    if isinstance(module, poolers.ROIPooler):
        return {"x": len(module.level_poolers)}
    if isinstance(module, (StandardRPNHead, RetinaNetHead)):
        return {"features": getattr(module, "_num_features", _FPN_LEVELS)}
    return {}


def is_plain_conv(module: nn.Module) -> bool:
    """Is this detectron2's convolution, norm and activation in one, with nothing overridden?"""
    return type(module) is layers.Conv2d and "forward" not in vars(module)


def is_unpatched(cls: Any) -> bool:
    """Is its forward the one that was written in the class?"""
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    home = getattr(unpatched(cls.forward), "__globals__", {})
    return home.get("__name__") == owner.__module__


def is_layers_and_tail(cls: type[nn.Module]) -> bool:
    """Is this a head whose forward calls `layers`, and then one of the wrapped functions?"""
    heads = mask_head.BaseMaskRCNNHead, keypoint_head.BaseKeypointRCNNHead
    return next(base for base in cls.__mro__ if "forward" in vars(base)) in heads


def after_conv(conv: nn.Module, x: Any) -> Any:
    for step in (conv.norm, conv.activation):
        x = x if step is None else step(x)
    return x


def install(patcher: Patcher) -> None:
    forwards: Any = {layers.Conv2d: _conv, poolers.ROIPooler: _pool, FastRCNNOutputLayers: _predict}
    for cls, stand_in in forwards.items():
        if is_unpatched(cls):
            patcher.patch(cls, "forward", stand_in)
    for cls in (Boxes, RotatedBoxes):
        patcher.patch(cls, "__init__", _box_constructor(unpatched(cls.__init__)))
    _track_built_instances(patcher)


def rebuild(value: Any, tracer: torch.fx.Tracer) -> Any:
    """A node that builds `value` again if it is one of detectron2's structures, else `value`."""
    if type(value) in (Boxes, RotatedBoxes):
        arguments = (value.tensor, type(value) is RotatedBoxes)
        return tracer.create_proxy("call_function", make_boxes, arguments, {})
    if type(value) is Instances:
        if _NODE not in vars(value):
            arguments = (value.image_size, value.get_fields())
            built = tracer.create_proxy("call_function", make_instances, arguments, {})
            if _NEW not in vars(value):
                return built
            vars(value)[_NODE] = built
            del vars(value)["_fields"]  # They would go stale.
        return vars(value)[_NODE]
    return value


def _conv(self: nn.Module, x: Any) -> Any:
    # detectron2's own first tests for an empty batch, to word an error that torch raises anyway.
    settings = self.stride, self.padding, self.dilation, self.groups
    return after_conv(self, nn.functional.conv2d(x, self.weight, self.bias, *settings))


def _predict(self: nn.Module, x: Any) -> Any:
    rows = torch.flatten(x, 1)  # Leaves a matrix as it is, so no test of the rank is needed.
    return self.cls_score(rows), self.bbox_pred(rows)


def _pool(self: nn.Module, x: Any, box_lists: Any) -> Any:
    if len(x) != len(self.level_poolers):
        raise InputError(f"this pooler takes {len(self.level_poolers)} feature maps, not {len(x)}")
    rois = boxes_to_rois(box_lists, x[0])
    if len(x) == 1:
        return self.level_poolers[0](x[0], rois)
    rule = self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
    rows = rows_by_level(box_lists, rois, rule)
    pooled = [pool(x[i], rois[rows[i]]) for i, pool in enumerate(self.level_poolers)]
    return merge_levels(pooled, rows)


def _box_constructor(original: Any) -> Any:
    def construct(self: Any, tensor: Any) -> None:
        if isinstance(tensor, torch.fx.Proxy):
            self.tensor = make_boxes(tensor, isinstance(self, RotatedBoxes)).tensor
        else:
            original(self, tensor)

    return construct


def _set_field(self: Instances, name: str, value: Any) -> None:
    self.get_fields()[name] = value  # Lengths are compared when the graph builds the object.


def _track_built_instances(patcher: Patcher) -> None:
    """Once a node is given an Instances that forward built, it may change the fields. So from
    then on the object is that of the graph, and every use of it is recorded."""

    def construct(self: Instances, *args: Any, **kwargs: Any) -> None:
        vars(self)[_NEW] = True
        initialise(self, *args, **kwargs)

    def recording(name: str, method: Any) -> Any:
        def call(self: Instances, *args: Any, **kwargs: Any) -> Any:
            if _NODE not in vars(self):
                return method(self, *args, **kwargs)
            if name == "__getattr__" and args[0].startswith("_"):
                raise AttributeError(args[0])
            built = vars(self)[_NODE]
            if name == "__getattr__":
                return built.get(*args)
            if name in ("set", "remove"):
                return change_fields(built, name, *args, *kwargs.values())
            return built.tracer.create_proxy("call_method", name, (built, *args), kwargs)

        return call

    initialise = unpatched(Instances.__init__)
    patcher.patch(Instances, "__init__", construct)
    patcher.patch(Instances, "set", recording("set", _set_field))
    for name in _METHODS:
        patcher.patch(Instances, name, recording(name, unpatched(vars(Instances)[name])))


@recorded(keep=True)
def change_fields(instances: Instances, method: str, *args: Any) -> None:
    getattr(instances, method)(*args)


@recorded()
def make_boxes(tensor: torch.Tensor, rotated: bool) -> Boxes:
    return RotatedBoxes(tensor) if rotated else Boxes(tensor)


@recorded()
def make_instances(image_size: tuple[int, int], fields: dict[str, Any]) -> Instances:
    return Instances(image_size, **fields)


@recorded()
def boxes_to_rois(box_lists: list[Boxes], features: torch.Tensor) -> torch.Tensor:
    if len(box_lists) != len(features):
        raise InputError(f"got boxes for {len(box_lists)} images, features for {len(features)}")
    if not box_lists:
        return features.new_zeros((0, 5))
    return poolers.convert_boxes_to_pooler_format(box_lists)


@recorded()
def rows_by_level(box_lists: list[Boxes], rois: torch.Tensor, rule: Any) -> list[torch.Tensor]:
    levels = poolers.assign_boxes_to_levels(box_lists, *rule) if box_lists else rois[:, 0]
    return [torch.where(levels == level)[0] for level in range(rule[1] - rule[0] + 1)]


@recorded()
def merge_levels(pooled: list[torch.Tensor], rows: list[torch.Tensor]) -> torch.Tensor:
    merged = pooled[0].new_zeros((sum(map(len, rows)), *pooled[0].shape[1:]))
    for values, index in zip(pooled, rows):
        merged[index] = values
    return merged
