"""The private copy of a model that capture and verification work on."""

import copy
from typing import Any

import torch
from torch import nn

from d2trace.errors import InputError


def working_copy(model: nn.Module, score_threshold: float | None, features: bool) -> nn.Module:
    """An eval-mode CPU copy, with the user's threshold and, if asked for, a `features` field."""
    from d2trace.models.repairs import make_runnable
    from d2trace.symbolic.swap import restore_parts

    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        model = model.module
    model = copy.deepcopy(model)
    restore_parts(model)
    model.eval().cpu().requires_grad_(False)
    model.d2trace_repairs = make_runnable(model)
    if score_threshold is not None:
        if not threshold_holders(model):
            raise InputError(
                "this model has no score threshold that d2trace can set (`test_score_thresh`)\n"
                "  Leave the option out, and set the model's own config key instead."
            )
        set_threshold(model, score_threshold)
    if features:
        heads = getattr(model, "roi_heads", None)
        if not hasattr(heads, "box_head") and not hasattr(heads, "res5"):
            raise InputError(
                "per-detection features come from the box head, and this model has none\n"
                "  Leave out --features; docs/parts.md shows how to read any inner layer."
            )
        model.roi_heads.register_forward_hook(_describe_detections)
    return model


def threshold_holders(model: nn.Module) -> list[nn.Module]:
    return [
        m for m in model.modules() if isinstance(vars(m).get("test_score_thresh"), (int, float))
    ]


def threshold_of(model: nn.Module) -> float | None:
    """The score threshold; a cascade uses its last stage's."""
    holders = threshold_holders(model)
    return float(holders[-1].test_score_thresh) if holders else None


def set_threshold(model: nn.Module, threshold: float) -> None:
    for holder in threshold_holders(model):
        holder.test_score_thresh = threshold


def _describe_detections(heads: Any, args: Any, output: Any) -> None:
    maps, found = args[1], output[0]
    boxes = [instances.pred_boxes for instances in found]
    if hasattr(heads, "res5"):
        vectors = heads._shared_roi_transform([maps[name] for name in heads.in_features], boxes)
    else:
        head = heads.box_head[-1] if isinstance(heads.box_head, nn.ModuleList) else heads.box_head
        vectors = head(heads.box_pooler([maps[name] for name in heads.box_in_features], boxes))
    vectors = vectors.mean((2, 3)) if vectors.ndim == 4 else vectors
    for instances, own in zip(found, torch.split(vectors, [b.tensor.shape[0] for b in boxes])):
        instances.features = own
