"""Ways to make a trained detector do less work, at some cost in accuracy."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from d2trace.errors import InputError
from d2trace.models.info import InputRule

_LEAST_LEVELS = 2


@dataclass(frozen=True)
class Shortcuts:
    """`size` is the image's short side in the network. `proposals` is how many the RPN keeps, on
    each level and in all. The `dropped_levels` finest levels of the pyramid are not computed."""

    size: int | None = None
    proposals: int | None = None
    dropped_levels: int = 0

    def __str__(self) -> str:
        words = [f"{self.size} px"] if self.size else []
        words += [f"{self.proposals} proposals"] if self.proposals else []
        if self.dropped_levels:
            words.append(f"{self.dropped_levels} level{'s' * (self.dropped_levels > 1)} fewer")
        return ", ".join(words) or "as trained"

    def resizing(self, rule: InputRule) -> InputRule:
        if self.size is None:
            return rule
        if rule.fixed_size:
            height, width = (side * self.size // min(rule.fixed_size) for side in rule.fixed_size)
            return replace(rule, fixed_size=(height, width))
        return replace(
            rule, min_size=self.size, max_size=rule.max_size * self.size // rule.min_size
        )

    def change(self, model: Any) -> None:
        """Changes `model` itself."""
        if self.dropped_levels > spare_levels(model) or self.proposals and not proposals_of(model):
            raise InputError(
                f"this model cannot run with {self}\n  Pass the config that it was tuned from."
            )
        if self.proposals:
            rpn = model.proposal_generator
            rpn.pre_nms_topk[False] = min(rpn.pre_nms_topk[False], self.proposals * _spread(rpn))
            rpn.post_nms_topk[False] = self.proposals
        for _ in range(self.dropped_levels):
            _drop_finest_level(model)


def short_side(rule: InputRule) -> int:
    """0 for a model that takes each image at its own size."""
    return min(rule.fixed_size) if rule.fixed_size else rule.min_size


def proposals_of(model: nn.Module) -> int:
    """0 for a model without detectron2's RPN."""
    rpn = getattr(model, "proposal_generator", None)
    counts = [getattr(rpn, name, None) for name in ("pre_nms_topk", "post_nms_topk")]
    return counts[1][False] if isinstance(counts[0], dict) and isinstance(counts[1], dict) else 0


def spare_levels(model: Any) -> int:
    """How many levels can go. Only in stock R-CNNs is it known who reads which."""
    from detectron2 import modeling
    from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
    from detectron2.modeling.proposal_generator import RPN
    from detectron2.modeling.roi_heads import CascadeROIHeads

    stock = (
        type(model) is modeling.GeneralizedRCNN
        and type(model.backbone) is modeling.FPN
        and type(model.proposal_generator) is RPN
        and type(model.proposal_generator.anchor_generator) is DefaultAnchorGenerator
        and type(model.roi_heads) in (modeling.StandardROIHeads, CascadeROIHeads)
    )
    if not stock:
        return 0
    levels = model.backbone._out_features
    readers = [getattr(model.roi_heads, name) for name in _poolers(model)]
    readers.append(model.proposal_generator.in_features)
    if any(list(names) != levels[: len(names)] for names in readers):
        return 0
    return max(min(map(len, readers)) - _LEAST_LEVELS, 0)


def _spread(rpn: Any) -> int:
    """A single level must supply the candidates that five would."""
    return max(5 // len(rpn.in_features), 1)


def _poolers(model: Any) -> dict[str, Any]:
    """By the name of the list of levels that each reads."""
    kinds = ("box", "mask", "keypoint")
    found = {f"{k}_in_features": getattr(model.roi_heads, f"{k}_pooler", None) for k in kinds}
    return {levels: pooler for levels, pooler in found.items() if pooler is not None}


def _drop_finest_level(model: Any) -> None:
    from detectron2.modeling.anchor_generator import BufferList

    pyramid, rpn, heads = model.backbone, model.proposal_generator, model.roi_heads
    # Its own lists run from coarse to fine. The layers stay registered, and are no longer called.
    pyramid.lateral_convs = pyramid.lateral_convs[:-1]
    pyramid.output_convs = pyramid.output_convs[:-1]
    pyramid.in_features, pyramid._out_features = pyramid.in_features[1:], pyramid._out_features[1:]
    anchors = rpn.anchor_generator
    rpn.in_features, anchors.strides = rpn.in_features[1:], anchors.strides[1:]
    anchors.num_features = len(anchors.strides)
    anchors.cell_anchors = BufferList([*anchors.cell_anchors][1:])
    for levels, pooler in _poolers(model).items():
        setattr(heads, levels, getattr(heads, levels)[1:])
        pooler.level_poolers, pooler.min_level = pooler.level_poolers[1:], pooler.min_level + 1
