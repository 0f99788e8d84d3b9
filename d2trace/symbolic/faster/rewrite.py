"""Rewrites a part's training graph to do less work. What it does not recognise stays as it is."""

import operator
from typing import Any

import torch
from detectron2 import layers
from detectron2.modeling.roi_heads.mask_head import mask_rcnn_loss
from torch import fx, nn
from torch.nn import functional as F

from d2trace.symbolic.components import is_unpatched, merge_levels
from d2trace.symbolic.faster import steps
from d2trace.symbolic.watch import Reads
from d2trace.tracing.tracer import has_hooks

_RELUS = (F.relu, F.relu_, torch.relu, torch.relu_)
# Only a few anchors or positions have a loss here. This is a hint: each step looks for itself.
_SPARSE = ("rpn_head.", "head.bbox_", "head.ctrness")
# These give the same in any layout, and pass it on.
_ANY_LAYOUT = (*_RELUS, operator.add, operator.mul, operator.truediv, F.max_pool2d, F.interpolate)
_ANY_LAYOUT_LAYERS = (nn.ReLU, nn.MaxPool2d, nn.Upsample, nn.ConvTranspose2d)
_ANY_LAYOUT_LAYERS += (nn.BatchNorm2d, nn.SyncBatchNorm, layers.NaiveSyncBatchNorm)  # type: ignore[assignment]
_SETTINGS = (
    "activation",
    "bias",
    "dilation",
    "groups",
    "norm",
    "padding",
    "padding_mode",
    "stride",
)
_STEPS = (steps.convolution, steps.anchor_head, steps.true_class_logits)


def rewrite(graph: fx.Graph, root: nn.Module, path: str, any_layout: bool, reads: Reads) -> bool:
    """Whether anything changed. What it looks at beside the layers' classes goes into `reads`."""
    rewriter = _Rewriter(graph, root)
    for node in list(graph.nodes):
        rewriter.pool_at_once(node)
    convs = [
        n for n in graph.nodes if rewriter.is_plain_conv(rewriter.layer(n)) and len(n.args) == 1
    ]
    reads.attributes |= {(n.target, name) for n in convs for name in _SETTINGS}
    made = []
    for node in convs:
        if not rewriter.true_class_only(node):
            name = f"{path}.{node.target}"
            made.append(rewriter.fuse(node, any(mark in name for mark in _SPARSE)))
    if path.endswith("rpn_head"):
        made = rewriter.drop_hidden_maps(made)
    rewriter.restore_layout(made, any_layout and not has_hooks(root))
    return any(node.target in (*_STEPS, steps.pool) for node in graph.nodes)


def _is_stock(module: Any, *classes: type) -> bool:
    if type(module) not in classes or has_hooks(module) or "forward" in vars(module):
        return False
    return is_unpatched(type(module))


class _Rewriter:
    def __init__(self, graph: fx.Graph, root: nn.Module) -> None:
        self.graph, self.root = graph, root

    def layer(self, node: Any) -> Any:
        is_call = isinstance(node, fx.Node) and node.op == "call_module"
        return self.root.get_submodule(node.target) if is_call else None

    @staticmethod
    def is_plain_conv(conv: Any) -> bool:
        if not _is_stock(conv, nn.Conv2d, layers.Conv2d):
            return False
        is_padded_plainly = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
        return is_padded_plainly and type(conv.weight) is nn.Parameter

    def fuse(self, node: Any, sparse: bool) -> fx.Node:
        """One step for a convolution and as much as it can take of what follows."""
        conv, graph, path = self.layer(node), self.graph, node.target
        is_ours = type(conv) is layers.Conv2d
        norm, activation = (conv.norm, conv.activation) if is_ours else (None, None)
        is_frozen = _is_stock(norm, layers.FrozenBatchNorm2d) and not conv.norm._parameters
        rest = ["norm"] * (norm is not None and not is_frozen)
        relu = not rest and (activation in _RELUS or _is_stock(activation, nn.ReLU))
        rest += ["activation"] * (activation is not None and not relu)
        taken, plus = [node], None
        if not rest and not relu:
            after = self._next(node)
            is_sum = after is not None and after.target is operator.add
            if is_sum and (others := [term for term in after.args if term is not node]):
                taken, plus = [node, after], others[0]
            if relu := self._is_relu(after := self._next(taken[-1])):
                taken.append(after)
        with graph.inserting_before(taken[-1]):
            folded = graph.get_attr(f"{path}.norm") if is_frozen else None
            arguments = graph.get_attr(path), node.args[0], folded, plus, relu, sparse
            result = step = graph.call_function(steps.convolution, arguments)
            for name in rest:
                if isinstance(getattr(conv, name), nn.Module):
                    result = graph.call_module(f"{path}.{name}", (result,))
                else:
                    result = graph.call_method(name, (graph.get_attr(path), result))
        self._replace(taken, result)
        return step

    def drop_hidden_maps(self, made: list[fx.Node]) -> list[fx.Node]:
        """Joins each step to the 1x1 layers that read it. Returns what then stands for `made`."""
        results = dict.fromkeys(made)
        for hidden in made:
            users: list[Any] = list(hidden.users)
            if not (
                users
                and self._is_bare(hidden, True)
                and all(self._is_bare(u, False) for u in users)
            ):
                continue
            with self.graph.inserting_before(hidden):
                last = [self.graph.node_copy(user.args[0]) for user in users]
                step = self.graph.call_function(steps.anchor_head, (*hidden.args[:2], last))
                picks = [
                    self.graph.call_function(operator.getitem, (step, i)) for i in range(len(users))
                ]
            for user, pick in zip(users, picks):
                self._replace([user], pick)
                del results[user]
            self.graph.erase_node(hidden)
            del results[hidden]
            results |= dict.fromkeys(picks)
        return list(results)

    def _is_bare(self, step: Any, relu: bool) -> bool:
        """A convolution with a bias, and with no norm or sum."""
        if step.target is not steps.convolution or step.args[2:5] != (None, None, relu):
            return False
        conv: Any = self.root.get_submodule(step.args[0].target)
        return (
            conv.bias is not None
            and steps.keeps_size(conv)
            and (relu or conv.kernel_size == (1, 1))
        )

    def true_class_only(self, node: Any) -> bool:
        conv, loss = self.layer(node), self._next(node)
        if not loss or loss.target is not mask_rcnn_loss or loss.args[:1] != (node,):
            return False
        has_more = getattr(conv, "norm", None) or getattr(conv, "activation", None)
        is_pointwise = {*conv.kernel_size, *conv.stride, conv.groups} == {1} and not any(
            conv.padding
        )
        if has_more or not is_pointwise or conv.out_channels == 1 or len(loss.args) < 2:
            return False
        with self.graph.inserting_before(loss):
            arguments = self.graph.get_attr(node.target), node.args[0], loss.args[1]
            self._replace([node], self.graph.call_function(steps.true_class_logits, arguments))
        return True

    def pool_at_once(self, node: Any) -> None:
        """All levels in one step, with no tensor for each in between."""
        levels, rows = node.args if node.target is merge_levels else ([node], None)
        if not all(_is_stock(self.layer(n), layers.ROIAlign) and len(n.args) == 2 for n in levels):
            return
        if rows is None and any(user.target is merge_levels for user in node.users):
            return
        rois = levels[0].args[1] if rows is None else levels[0].args[1].args[0]
        with self.graph.inserting_before(node):
            poolers = [self.graph.get_attr(level.target) for level in levels]
            arguments = poolers, [level.args[0] for level in levels], rois, rows
            step = self.graph.call_function(steps.pool, arguments)
        self._replace(levels if rows is None else [*levels, node], step)

    def restore_layout(self, made: list[fx.Node], at_output: bool) -> None:
        """Code that we do not know gets the usual layout: it may take a view, or draw a mask."""
        unsafe: set[fx.Node] = set()
        for node in reversed(self.graph.nodes):
            if any(self._needs_usual_layout(user, unsafe, at_output) for user in node.users):
                unsafe.add(node)
        for step in unsafe.intersection(made):
            with self.graph.inserting_after(step):
                usual = self.graph.call_method("contiguous", (step,))
            step.replace_all_uses_with(usual, lambda user, usual=usual: user is not usual)

    def _needs_usual_layout(self, user: Any, unsafe: set[fx.Node], at_output: bool) -> bool:
        if user.op == "output":
            return not at_output
        is_size = user.target == "size" or user.target is getattr and user.args[1] == "shape"
        if is_size or user.target in _STEPS or _is_stock(self.layer(user), nn.Flatten):
            return False
        passes_on = user.target in _ANY_LAYOUT or _is_stock(self.layer(user), *_ANY_LAYOUT_LAYERS)
        return user in unsafe or not passes_on

    def _is_relu(self, node: Any) -> bool:
        return node is not None and (node.target in _RELUS or _is_stock(self.layer(node), nn.ReLU))

    def _next(self, node: fx.Node) -> Any:
        """Its one user, if nothing that runs in between could write to a tensor."""
        if len(node.users) != 1:
            return None
        (user,), between = node.users, node.next
        while between is not user:
            is_conv = between.target is steps.convolution or self.is_plain_conv(self.layer(between))
            if not (is_conv or between.op == "get_attr" or between.target is getattr):
                return None
            between = between.next
        return user

    def _replace(self, old: list[fx.Node], new: fx.Node) -> None:
        old[-1].replace_all_uses_with(new)
        for node in reversed(old):
            self.graph.erase_node(node)
