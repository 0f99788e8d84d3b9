"""Calls of a part at several batch and image sizes: to learn its free axes, and to verify it."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from d2trace.capture.part.arguments import Call, is_per_image
from d2trace.capture.threshold.constant import threshold_holders
from d2trace.errors import InputError
from d2trace.models import running
from d2trace.models.info import ModelInfo
from d2trace.models.preprocess import eager_inputs
from d2trace.models.scenes import resized
from d2trace.verify.scenes import companions

# Each is a batch. Their sides differ at every stride up to 64.
_BATCHES = ([(203, 277)], [(395, 173), (300, 150)], [(97, 330), (90, 128), (64, 120)], [(32, 37)])


def recorded_calls(
    model: nn.Module, path: str, info: ModelInfo, pictures: dict[str, np.ndarray]
) -> list[Call]:
    """What the part at `path` is given when `model`, a private copy, runs."""
    batches = {name: [eager_inputs(info, one)["image"]] for name, one in pictures.items()}
    as_given = replace(info, rule=replace(info.rule, min_size=0, max_size=0))
    for sizes in _BATCHES:
        varied = map(resized, companions(next(iter(pictures.values())), len(sizes)), sizes)
        title = "a batch of {} at {}x{}".format(len(sizes), *sizes[0])
        batches[title] = [eager_inputs(as_given, one)["image"] for one in varied]

    part, made = model.get_submodule(path), calls_of(model, path, batches.values())
    return [
        Call.of(part, args, kwargs, len(images), title)
        for (title, images), calls in zip(batches.items(), made)
        for args, kwargs in calls
    ]


def calls_of(model: nn.Module, path: str, batches: Iterable[list[Tensor]]) -> list[list[Any]]:
    """For each batch, the part's arguments and keywords in each of its calls."""
    for holder in threshold_holders(model):
        holder.test_score_thresh = 0.0  # so that mask and keypoint heads get some boxes
    calls: list[list[Any]] = []
    hook = model.get_submodule(path).register_forward_pre_hook(
        lambda _, *call: calls[-1].append(copy.deepcopy(call)), with_kwargs=True
    )
    with hook, torch.no_grad():
        for images in batches:
            calls.append([])
            running.run_network(model, *images)
    if not any(calls):
        raise InputError(
            f"the model never calls {path} as a module during inference, so it cannot be checked\n"
            "  Name the module that holds it, or one inside it."
        )
    return calls


def without_rows(call: Call, row_inputs: Sequence[str]) -> Call:
    def emptied(name: str, value: Any) -> Any:
        if is_per_image(value):
            return [item[:0] for item in value]
        return value[:0] if name in row_inputs else value

    return replace(call.mapped(emptied), title="no rows")
