"""Calls made from the user's example: to learn which axes are free, and to verify them."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from d2trace.capture.module.retracing import loaded_in
from d2trace.capture.part.arguments import Call, is_per_image, tensors_of
from d2trace.capture.part.axes import MOST_CHANNELS, is_picture
from d2trace.errors import InputError
from d2trace.models.info import InputRule
from d2trace.models.structures import ImageList
from d2trace.tracing.state import tensors_in
from d2trace.verify.samples import picture_for

# Copies of the example, and how much taller and wider.
_VARIATIONS = ((2, 1, 1), (3, 2, 3), (1, 3, 2))
_STRETCHES = ((1.31, 0.73), (0.57, 1.49), (0.11, 0.13))  # for one axis, the next, and so on
Axis = tuple[int, int]  # a length, and how many earlier axes of the same tensor have it


def varied_calls(part: nn.Module, example: Any) -> tuple[list[Call], list[str], tuple[str, ...]]:
    """The example and those variations of it that `part` takes; the others' titles; and notes."""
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
    for call in _around_a_detector(part, first) if _holds_a_detector(part) else _variations(first):
        if _refusal(part, call):
            refused.append(f"{call.title}, which the part itself refuses")
        else:
            calls.append(call)
    if _holds_a_detector(part):
        calls = [call for call in calls if not _is_left_to_ties(part, call)] or calls
    return calls, refused, tuple(_fixed_axes(part, calls))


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


def _holds_a_detector(part: nn.Module) -> bool:
    return any(one.manifest.part is None for one in loaded_in(part).values())


def _is_left_to_ties(part: nn.Module, call: Call) -> bool:
    """On a flat picture all candidates tie, so it shows something only if none is found."""
    if not any(is_picture(one) and one.min() == one.max() for one in call.leaves().values()):
        return False
    with torch.no_grad():
        results = tensors_in(copy.deepcopy(call).run(part))
    return all(one.numel() for one in results)


def _axes(call: Call) -> dict[Axis, dict[str, int]]:
    """Where each is, by tensor. Equal lengths in several tensors are taken for one axis."""
    axes: dict[Axis, dict[str, int]] = {}
    for name, value in call.leaves().items():
        before = Counter[int]()
        for place, length in enumerate(value.shape if isinstance(value, Tensor) else ()):
            axes.setdefault((length, before[length]), {})[name] = place
            before[length] += 1
    return axes


def _stretched(first: Call, factors: Mapping[Axis, float]) -> Call:
    axes = _axes(first)

    def stretch(name: str, value: Any) -> Any:
        for axis, factor in factors.items():
            if name in axes[axis]:
                places = torch.linspace(0, axis[0] - 1, int(axis[0] * factor) + 1)
                value = value.index_select(axes[axis][name], places.round().long())
        return value

    call = first.mapped(stretch)
    shape = "x".join(map(str, next(iter(tensors_of(call).values())).shape))
    return replace(call, title=f"{first.title} at {shape}")


def _around_a_detector(part: nn.Module, first: Call) -> Iterator[Call]:
    """A detector takes a picture of any size, in whichever layout its wrapper has it."""
    long = [axis for axis in _axes(first) if axis[0] > MOST_CHANNELS]
    free = [axis for axis in long if not _refusal(part, _stretched(first, {axis: 1.2}))]

    def shown(pixels: Tensor, _name: str, value: Any) -> Any:
        if not is_picture(value):
            return value
        for place, (has, needs) in enumerate(zip(pixels.shape, value.shape)):
            pixels = pixels.index_select(place, torch.arange(needs) * has // needs)
        return pixels

    sources = [first]
    if any(map(is_picture, first.leaves().values())):  # an example is often all zeros
        picture = torch.tensor(picture_for(InputRule()))
        for title, pixels in {"a picture": picture, "a blank": picture * 0}.items():
            sources.append(replace(first.mapped(partial(shown, pixels)), title=title))
    yield from sources[1:]
    for factors in _STRETCHES if free else ():
        yield _stretched(sources[:2][-1], {axis: factors[n % 2] for n, axis in enumerate(free)})


def _fixed_axes(part: nn.Module, calls: list[Call]) -> Iterator[str]:
    """A note for each axis that the user might expect to be free."""
    tensors = [tensors_of(call) for call in calls]
    for axis, places in _axes(calls[0]).items():
        name, place = next(iter(places.items()))
        if axis[0] and all(one[name].shape[place] == axis[0] for one in tensors):
            fixed = f"axis {place} of `{name}` is fixed at {axis[0]}"
            if not _refusal(part, _stretched(calls[0], {axis: 1.2})):
                yield f"{fixed}, although the module takes other lengths"
            elif axis[0] > MOST_CHANNELS and _holds_a_detector(part):
                yield f"{fixed}, as the module refuses another length"
