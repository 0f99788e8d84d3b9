"""Runs the model's own code, with each tie decided as a `Lean` asks. No value moves further than
rounding could have moved it, so the result is one that the model itself might have given."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchvision import ops

from d2trace.runtime.detections import Detections
from d2trace.tracing.patcher import Patcher, unpatched
from d2trace.verify.detector.reading import WithScores
from d2trace.verify.expected import BOX_LIMIT, Expected, whole_mask
from d2trace.verify.judges.ties import STEP, Lean, same_detection

_COMPARISONS = {"gt", "ge", "lt", "le", "greater", "greater_equal", "less", "less_equal"}


@contextmanager
def leaning(lean: Lean, network_size: torch.Size) -> Iterator[None]:
    from detectron2.layers import batched_nms_rotated, paste_masks_in_image

    found, suppressions = lean.found, (ops.batched_nms, ops.nms, batched_nms_rotated)
    wrappers = {
        nms: partial(_suppress, unpatched(nms), found, network_size) for nms in suppressions
    }
    if not lean[1]:
        wrappers[paste_masks_in_image] = partial(_paste, unpatched(paste_masks_in_image), found)
    with Patcher() as patcher, _Leaning(lean):
        patcher.patch_everywhere(wrappers)
        yield


def settle(result: Expected, found: Detections) -> None:
    """Gives `result` the export's labels and keypoints, wherever its own scores for them tie."""
    if isinstance(result, WithScores) and result.semantic is not None:
        labels = _best_labels(torch.from_numpy(result.logits), found)
        result.semantic[:] = result.semantic if labels is None else labels.numpy()
    if result.keypoints is not None and found.keypoints is not None:
        for row in range(len(result)):
            if (partner := same_detection(result, row, found)) is not None:
                points = found.keypoints[partner, :, :2]
                ties = result.keypoints_tie(row, points)
                result.keypoints[row, ties, :2] = points[ties]


class _Leaning(TorchFunctionMode):
    def __init__(self, lean: Lean) -> None:
        super().__init__()
        self.step, self.found = lean[1], lean.found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        values = args[0] if args else None
        if not (isinstance(values, Tensor) and values.is_floating_point()):
            return func(*args, **kwargs)
        if name in _COMPARISONS and len(args) == 2 and isinstance(args[1], int | float):
            # A whole number is a count, an empty area or a saturated score: nothing rounded it.
            moved = values + self.step * max(abs(args[1]), 1)
            return func(torch.where(values == values.round(), values, moved), args[1], **kwargs)
        if name == "topk":
            return _first_among_equals(*args, **kwargs)
        if name in ("sort", "argsort"):
            indices = _stable_order(*args, **kwargs)
            return (
                indices
                if name == "argsort"
                else torch.return_types.sort((func(*args, **kwargs).values, indices))
            )
        if name == "argmax" and (*args[1:], *kwargs.values()) == (0,):
            labels = _best_labels(values, self.found)
            return func(*args, **kwargs) if labels is None else labels
        return func(*args, **kwargs)


def _stable_order(values: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Tensor:
    return values.argsort(dim=dim, descending=descending, stable=True)


def _first_among_equals(
    values: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    """As ONNX defines it. torch leaves the order of equal values open."""
    indices = _stable_order(values, dim, largest).narrow(dim, 0, k)
    return torch.return_types.topk((values.gather(dim, indices), indices))


def _best_labels(logits: Tensor, found: Detections) -> Tensor | None:
    """None unless `logits` could be those of the export's semantic map."""
    if found.semantic is None or logits.shape[1:] != found.semantic.shape:
        return None
    theirs = torch.from_numpy(found.semantic.astype(np.int64)).clamp(0, len(logits) - 1)
    best, own = logits.max(0)
    size = torch.maximum(best.abs(), logits.amin(0).abs()).nan_to_num(posinf=0)
    return torch.where(best - logits.gather(0, theirs[None])[0] <= STEP * size, theirs, own)


def _paste(
    paste: Callable[..., Tensor],
    found: Detections,
    masks: Tensor,
    boxes: Any,
    image_shape: Any,
    threshold: float = 0.5,
) -> Tensor:
    least, most = (paste(masks, boxes, image_shape, threshold + step) for step in (STEP, -STEP))
    if not found.has_masks or tuple(image_shape) != found.image_size:
        return paste(masks, boxes, image_shape, threshold)
    for row, box in enumerate(getattr(boxes, "tensor", boxes).numpy()):
        near = np.flatnonzero(np.abs(found.boxes - box).max(1) <= 1)
        theirs = [torch.tensor(whole_mask(found, partner)) for partner in near.tolist()]
        if theirs:  # of several with one box, the mask that leaves the bracket least
            strays = [int((least[row] & ~one | one & ~most[row]).sum()) for one in theirs]
            least[row] |= most[row] & theirs[strays.index(min(strays))]
    return least


def _suppress(
    nms: Callable[..., Tensor], found: Detections, size: torch.Size, *args: Any, **kwargs: Any
) -> Tensor:
    """Among level scores, the boxes that the export kept come first, and in its order."""
    call = inspect.signature(nms).bind(*args, **kwargs).arguments
    boxes, scores = call["boxes"].numpy(), call["scores"].double().numpy()
    favour = np.zeros(len(scores))
    if len(found) and boxes.shape[1] == found.boxes.shape[1]:
        limits = np.array([size[1], size[0]] * 2)
        columns = 4 if boxes.shape[1] == 4 else 2  # of a rotated box, only the centre is scaled so
        places = boxes[:, :4].clip(0, limits)[:, :columns]
        kept = (found.boxes[:, :4] * limits / np.tile(found.image_size[::-1], 2)).clip(0, limits)
        groups = call["idxs"].numpy() if "idxs" in call else None
        for row, box in enumerate(kept[:, :columns]):
            same = np.abs(places - box).max(1) <= BOX_LIMIT
            if groups is not None and (own := same & (groups == found.classes[row])).any():
                same = own
            favour[same] = np.maximum(favour[same], 1 - row / len(found) / 2)
    order = np.argsort(-(scores + favour * STEP * np.maximum(np.abs(scores), 1)), kind="stable")
    call["scores"] = torch.tensor(-order.argsort(), dtype=call["scores"].dtype)
    return nms(**call)
