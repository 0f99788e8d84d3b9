"""The private copies of a model that capture and verification work on."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from d2trace.capture.module.retracing import make_plain
from d2trace.capture.quantized.observers import freeze_scales
from d2trace.capture.threshold.constant import final_holders
from d2trace.errors import InputError
from d2trace.models.copies import cpu_copy, unwrapped
from d2trace.models.info import ModelInfo
from d2trace.models.structures import HAS_DETECTRON2
from d2trace.symbolic.replace import settle_swapped

NOTES_ATTRIBUTE = "d2trace_repairs"
_LOW_PRECISION = (torch.float16, torch.bfloat16)


def working_copy(model: nn.Module, score_threshold: float | None, features: bool) -> nn.Module:
    """An eval-mode CPU copy, with the user's threshold and, if asked for, a `features` field.

    Each other way in which it differs from `model` has a note in its `d2trace_repairs`.
    """
    model = cpu_copy(unwrapped(model))
    model.eval().requires_grad_(False)
    settle_swapped(model)
    make_plain(model)
    notes = [*_repairs(model), *freeze_scales(model)]
    if any(tensor.dtype in _LOW_PRECISION for tensor in model.parameters()):
        model.float()
        notes.append(
            "the model's 16-bit weights were widened to fp32; for a file that computes in 16 bits, "
            "use --precision fp16"
        )
    setattr(model, NOTES_ATTRIBUTE, tuple(notes))
    if score_threshold is not None:
        if not final_holders(model):
            raise InputError(
                "this model has no score threshold that d2trace can set (`test_score_thresh`)\n"
                "  Leave the option out, and set the model's own config key instead."
            )
        for holder in final_holders(model):
            holder.test_score_thresh = score_threshold
    if features:
        heads = getattr(model, "roi_heads", None)
        if not hasattr(heads, "box_head") and not hasattr(heads, "res5"):
            raise InputError(
                "per-detection features come from the box head, and this model has none\n"
                "  Leave out --features; docs/parts.md shows how to read any inner layer."
            )
        model.roi_heads.register_forward_hook(_describe_detections)
    return model


def _repairs(model: nn.Module) -> list[str]:
    if not HAS_DETECTRON2:
        return []
    from d2trace.models.repairs import make_runnable

    return list(make_runnable(model))


def with_repairs(info: ModelInfo, copy: nn.Module) -> ModelInfo:
    """With the notes of a working copy."""
    repairs = dict.fromkeys([*info.reference_notes, *getattr(copy, NOTES_ATTRIBUTE)])
    return replace(info, reference_notes=tuple(repairs))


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
