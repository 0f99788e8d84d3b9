"""Random weights that keep every activation near unit size, so that a model finds something.

detectron2's own initialisation relies on a pretrained backbone: without one, activations overflow,
and the heads give every anchor nearly the same score.
"""

import copy
import math
import re
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from d2trace.errors import InputError
from d2trace.examples import made_up, stretched, summary
from d2trace.models.further_inputs import InputDict, as_tensors, does_not_run, shape_guesses
from d2trace.models.info import ModelInfo
from d2trace.models.named_devices import while_running
from d2trace.models.preprocess import eager_inputs

# Root mean square of a layer's output, by the layer's own name; 1 for all others.
_OUTPUT_SIZES = {
    "conv3": 0.3,  # a weak residual branch keeps deep networks from amplifying rounding errors
    "conv2_offset": 0.3,
    "bbox_pred": 0.3,
    "cls_score": 1.5,
}
_BOX_DELTAS = 0.2
_CENTRED = ("cls_score", "objectness_logits", "predictor", "anchor_deltas")
_SIDE = 192
_TRIES_FOR_QUERIES = 4
_OF_CLASSES = re.compile(
    r"(cls|class|cate)(es|_(embed|head|score|logit|pred|out)\w*)?$|classifier$"
)
_SPREADS = (1, 1.5, 2, 2.5, 3, 4, 5, 7, 10)  # of class logits
_MASK_LOGITS = 4
_LEAST_SPREAD = 0.02  # to enlarge a smaller one would bring out rounding errors


class ZerosForEmpty(TorchFunctionMode):
    """Some models leave a parameter for their checkpoint to fill, and it may hold NaN till then."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.empty:
            result.data.zero_()
        return result


def initialise(model: nn.Module, info: ModelInfo) -> None:
    """Redraw `model`'s weights in place, scaling each layer by what it gives on one image.

    That image is small, unless the model runs only at the sizes of its config.
    """
    rule = info.rule
    try:
        _initialise(model, info, rule.fixed_size or (_SIDE, _SIDE))
    except (RuntimeError, AssertionError, ValueError, IndexError, InputError):
        if rule.fixed_size or not rule.min_size:
            raise
        _initialise(model, info, (min(rule.min_size, rule.max_size),) * 2)


def _initialise(model: nn.Module, info: ModelInfo, size: Any) -> None:
    names = {module: name for name, module in model.named_modules()}
    pending = {m for m in names if getattr(getattr(m, "weight", None), "ndim", 0) >= 2}
    embeddings = [m for m in names if isinstance(m, nn.Embedding)]
    pending -= set(embeddings)

    def rescale(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if layer not in pending or not isinstance(output, torch.Tensor) or not output.numel():
            return None
        pending.discard(layer)
        role = next(part for part in reversed(names[layer].split(".")) if not part.isdigit())
        _rescale(layer, role, output)
        return layer.forward(*args, **kwargs)

    with torch.no_grad(), while_running(model):
        for layer, name in names.items():
            if layer in pending:
                nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
                if getattr(layer, "bias", None) is not None:
                    layer.bias.zero_()
                if name.endswith("conv3") and isinstance(
                    getattr(layer, "norm", None), nn.GroupNorm
                ):
                    layer.norm.weight.fill_(_OUTPUT_SIZES["conv3"])
        sample = _sample_input(info, *size)
        sample.update(_further_inputs(model.eval(), info, sample))
        hooks = [m.register_forward_hook(rescale, with_kwargs=True) for m in pending]
        try:
            results = model([sample])
        finally:
            for hook in hooks:
                hook.remove()
        # Queries that are all alike give a map of one class, which verification refuses. Larger
        # ones differ more, unless the levels' embeddings grow with them and drown the image.
        drawn = [(one.weight, one.weight.clone()) for one in embeddings]
        first, queries = results, [one for one in embeddings if "level" not in names[one]]
        for chosen in filter(None, (embeddings, queries)):
            for weight, values in drawn:
                weight.copy_(values)
            if not _has_one_class(results := _enlarge(model, chosen, sample, first)):
                break
        # Verification can lower a `test_score_thresh`, and no other.
        if _is_blank(results) and not any(hasattr(m, "test_score_thresh") for m in names):
            _spread_classes(model, _class_layers(model, info), sample)
        if _has_flat_maps(results) and _has_flat_maps(model([sample])):
            _spread_masks(model, _class_layers(model, info), sample)


def _enlarge(model: nn.Module, embeddings: list[nn.Embedding], sample: Any, results: Any) -> Any:
    for _ in range(_TRIES_FOR_QUERIES):
        if not _has_one_class(results):
            break
        for embedding in embeddings:
            embedding.weight.mul_(4)
        results = model([sample])
    return results


def _first(results: Any) -> dict[str, Any]:
    first = results[0] if isinstance(results, list) and results else results
    return first if isinstance(first, dict) else {}


def _further_inputs(model: nn.Module, info: ModelInfo, sample: dict[str, Any]) -> dict[str, Any]:
    """From what a manifest keeps of the examples, so that `verify` draws the same weights."""
    given = (info.examples or {}).items()
    examples = {name: made_up(summary(one), one.dtype.name) for name, one in given}
    failures = []
    for shapes in shape_guesses(examples, sample["image"].shape[1:]) if examples else ():
        tensors = as_tensors({name: stretched(examples[name], shapes[name]) for name in examples})
        try:
            model([InputDict(copy.deepcopy(sample | tensors))])
            return tensors
        except InputError:
            raise
        except Exception as error:
            failures.append(error)
    if failures:
        raise does_not_run(examples, failures[0]) from failures[0]
    return {}


def _has_one_class(results: Any) -> bool:
    logits = _first(results).get("sem_seg")
    return logits is not None and len(logits.argmax(0).unique()) == 1


def _is_blank(results: Any) -> bool:
    """Whether it has no detections or no segments, where the model gives those."""
    found, panoptic = map(_first(results).get, ("instances", "panoptic_seg"))
    lists = getattr(found, "scores", None), panoptic and panoptic[1]
    return any(one is not None and not len(one) for one in lists)


def _has_flat_maps(results: Any) -> bool:
    panoptic = _first(results).get("panoptic_seg")
    return _has_one_class(results) or bool(panoptic and panoptic[1] == [])


def _class_layers(model: nn.Module, info: ModelInfo) -> list[Any]:
    counts = {len(names) for names in (info.labels.class_names, info.labels.semantic_names)} - {0}
    return [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)
        and (_OF_CLASSES.search(name) or {len(layer.weight), len(layer.weight) - 1} & counts)
        and layer.bias is not None
    ]


def _spread_classes(model: nn.Module, layers: list[Any], sample: dict[str, Any]) -> None:
    """Lets rows differ in their classes, until a score passes the model's own threshold.

    No more than that: a segment needs a mask that few others compete with.
    """
    logits: dict[Any, torch.Tensor] = {}

    def note(layer: nn.Module, _args: Any, output: torch.Tensor) -> None:
        if len(rows := _rows(layer, output)) > 1:
            logits[layer] = rows.clone()

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        model([sample])
    drawn = {layer: (layer.weight.clone(), layer.bias.clone()) for layer in logits}
    for spread in _SPREADS if drawn else ():
        for layer, (weight, bias) in drawn.items():
            gain = spread / max(float(logits[layer].std(0).mean()), _LEAST_SPREAD)
            layer.weight.copy_(weight * gain)
            layer.bias.copy_((bias - logits[layer].mean(0)) * gain)
        if not _is_blank(results := model([sample])) and not _has_one_class(results):
            return
    for layer, (weight, bias) in drawn.items():
        layer.load_state_dict({"weight": weight, "bias": bias}, strict=False)


def _spread_masks(model: nn.Module, class_layers: list[Any], sample: dict[str, Any]) -> None:
    """Takes from the layers that make masks what all queries, or all pixels, have in common."""
    kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.SyncBatchNorm, nn.BatchNorm2d
    named = (layer for name, layer in model.named_modules() if "mask" in name)
    layers = [one for one in named if isinstance(one, kinds) and one.bias is not None]
    drawn = copy.deepcopy(model.state_dict())

    def centre(layer: Any, args: Any, output: torch.Tensor) -> torch.Tensor | None:
        if len(rows := _rows(layer, output)) < 2:
            return None
        spread = _MASK_LOGITS if rows.shape[1] == 1 else 1
        gain = spread / max(float(rows.std(0).mean()), _LEAST_SPREAD)
        layer.weight.mul_(gain)
        layer.bias.sub_(rows.mean(0)).mul_(gain)
        return layer.forward(*args)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(centre))
        model([sample])
    _spread_classes(model, class_layers, sample)
    if _has_flat_maps(model([sample])):
        model.load_state_dict(drawn)


def _rows(layer: nn.Module, output: torch.Tensor) -> torch.Tensor:
    """One for each query or pixel, with a column for each channel."""
    last = output if isinstance(layer, nn.Linear) else output.movedim(1, -1)
    return last.reshape(-1, last.shape[-1])


def _rescale(layer: nn.Module, role: str, output: torch.Tensor) -> None:
    # Queries start out much alike, and enlarging only their differences would saturate the scores.
    has_queries = isinstance(layer, nn.Linear) and output.ndim > 2
    least = float(output.square().mean().sqrt()) / 4 if has_queries else 0
    if isinstance(layer, nn.Linear):  # its channels come last, after any number of other axes
        output = output.reshape(-1, output.shape[-1])
    centre = role in _CENTRED and layer.bias is not None and output.numel() > 8 * output.shape[1]
    mean = output.transpose(0, 1).flatten(1).mean(1) if centre else None
    if mean is not None:
        output = output - mean.view(-1, *[1] * (output.ndim - 2))
    gain = _OUTPUT_SIZES.get(role, _BOX_DELTAS if "delta" in role else 1.0) / max(
        float(output.square().mean().sqrt()), least, 1e-6
    )
    layer.weight.mul_(gain)
    if mean is not None:
        layer.bias.copy_(-mean * gain)
    if role == "cls_score" and output.ndim == 4 and layer.bias is not None:
        layer.bias.sub_(math.log(1000))  # most anchors of a dense head see background
    if role == "bbox_pred" and output.ndim == 4 and output.shape[1] == 4 and layer.bias is not None:
        layer.bias.add_(1.0)  # anchor-free heads predict distances, which must be positive


def _sample_input(info: ModelInfo, height: int, width: int) -> dict[str, Any]:
    channels = info.rule.channels
    blocks = F.interpolate(torch.rand(1, channels, 6, 6), (height, width))[0]
    planes = blocks * 215 + torch.rand(channels, height, width) * 40
    proposals = None
    if info.proposal_limit is not None:
        corners = torch.rand(64, 2, 2).sort(1).values * min(height, width)
        proposals = corners.flatten(1).numpy()
    unresized = replace(info, rule=replace(info.rule, fixed_size=(height, width)))
    picture = info.rule.at_depth(planes.permute(1, 2, 0).byte().numpy())
    inputs = eager_inputs(unresized, picture, proposals=proposals)
    if info.rule.ranges:
        return inputs
    # Unrounded where the type allows: `verify` must draw the weights of earlier exports again.
    inputs["image"] = planes.to(inputs["image"].dtype)
    return inputs
