"""Calls of a part at several batch and image sizes: to learn its free axes, and to verify it."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.structures import ImageList
from torch import Tensor, nn

from d2trace.capture.part.arguments import Call, is_per_image, tensors_of
from d2trace.capture.threshold.constant import threshold_holders
from d2trace.errors import InputError
from d2trace.models import running
from d2trace.models.info import ModelInfo
from d2trace.models.preprocess import eager_inputs
from d2trace.models.scenes import resized
from d2trace.verify.scenes import companions

# Each is a batch. Their sides differ at every stride up to 64.
_BATCHES = ([(203, 277)], [(395, 173), (300, 150)], [(97, 330), (90, 128), (64, 120)], [(32, 37)])
# Copies of the example, and how much taller and wider.
_VARIATIONS = ((2, 1, 1), (3, 2, 3), (1, 3, 2))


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


def varied_calls(part: nn.Module, example: Any) -> tuple[list[Call], list[str]]:
    """The user's example and those variations of it that `part` takes, and the others' titles."""
    args = example if type(example) is tuple else (example,)
    first = Call.of(part, args, {}, 0, "the example").mapped(_on_cpu)
    tensors = list(tensors_of(first).values())
    if not tensors:
        raise InputError("the example holds no tensor\n  Pass the part's arguments, as a tuple.")
    listed = [v for v in first.leaves().values() if is_per_image(v) or isinstance(v, ImageList)]
    first = replace(first, images=len([*listed, tensors[0].reshape(*tensors[0].shape or [1])][0]))
    if error := _refusal(part, first):
        raise InputError(
            f"the part fails on the example: {error}\n  Pass its arguments, as a tuple."
        )
    calls, refused = [first], []
    for call in _variations(first):
        if _refusal(part, call):
            refused.append(f"{call.title}, which the part itself refuses")
        else:
            calls.append(call)
    return calls, refused


def without_rows(call: Call, row_inputs: Sequence[str]) -> Call:
    def emptied(name: str, value: Any) -> Any:
        if is_per_image(value):
            return [item[:0] for item in value]
        return value[:0] if name in row_inputs else value

    return replace(call.mapped(emptied), title="no rows")


def _on_cpu(_name: str, value: Any) -> Any:
    if is_per_image(value):
        return [item.to("cpu") for item in value]
    value = value.detach() if isinstance(value, Tensor) else value
    return value.to("cpu") if hasattr(value, "to") else value


def _variations(first: Call) -> Iterator[Call]:
    generator = torch.Generator().manual_seed(0)

    def grown(copies: int, taller: int, wider: int, trim: int, name: str, value: Any) -> Any:
        if isinstance(value, ImageList):
            sizes = [(height * taller, width * wider) for height, width in value.image_sizes]
            return ImageList(grown(copies, taller, wider, 0, name, value.tensor), sizes * copies)
        if is_per_image(value):
            return [copy.deepcopy(item) for item in list(value) * copies]
        if not isinstance(value, Tensor) or not value.ndim:
            return value
        value = torch.cat([value] * copies)
        if value.ndim != 4:
            return value
        value = value.repeat(1, 1, taller, wider)[:, :, trim:, trim * 3 :].contiguous()
        if not value.is_floating_point():
            return value
        noise = torch.randn(value.shape, generator=generator)  # an example is often all zeros
        return value + (noise * (float(value.std().nan_to_num()) / 2 or 1)).to(value.dtype)

    for copies, taller, wider, trim in [*((*one, 0) for one in _VARIATIONS), (2, 2, 2, 1)]:
        title = f"{copies} times the batch, {taller} times as tall and {wider} times as wide"
        call = first.mapped(partial(grown, copies, taller, wider, trim))
        yield replace(call, images=first.images * copies, title="odd sizes" if trim else title)


def _refusal(part: nn.Module, call: Call) -> str | None:
    try:
        with torch.no_grad():
            copy.deepcopy(call).run(part)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
