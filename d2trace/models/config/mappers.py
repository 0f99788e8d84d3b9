"""Reads how a LazyConfig's test loader prepares images, and refuses what a graph would not do."""

import inspect
import pydoc
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from detectron2.config import instantiate
from detectron2.data import DatasetMapper, transforms
from fvcore.transforms import NoOpTransform
from omegaconf import DictConfig
from PIL import Image

from d2trace.errors import InputError
from d2trace.models.info import InputRule, ModelInfo, input_rule
from d2trace.models.preprocess import eager_inputs
from d2trace.tracing.state import random_state_kept

MAPPER = "dataloader.test.mapper"
# All that a subclass may define without a say in the pixels, besides names that are new.
_HARMLESS = {"__doc__", "__module__", "__dict__", "__weakref__", "_transform_annotations"}
_HARMLESS |= {"__firstlineno__", "__static_attributes__", "__annotations__", "__repr__", "__str__"}
# Libraries' own classes that do what DatasetMapper does. As forks edit them, each is also tried.
_EQUIVALENT = {("detrex", "DetrDatasetMapper")}
_INTO_THE_MODEL = "If it changes pixels, do that in the model's forward, where it is traced."


def rule_of_mapper(mapper: Any, means: int, ranges: Any = None) -> InputRule:
    """`mapper` is the config's entry, and `means` the number of the model's pixel means."""
    if mapper is not None and not isinstance(mapper, DictConfig):
        _refuse(mapper, "is an object, and does not say in the config what it does", settable=False)
    mapper = mapper or {}
    target = _located(mapper.get("_target_", DatasetMapper))
    package = getattr(target, "__module__", "").partition(".")[0]
    equivalent = (package, getattr(target, "__name__", "")) in _EQUIVALENT
    if not equivalent:
        _check_class(target)
    order = mapper.get("image_format", mapper.get("img_format"))
    steps = mapper.get("augmentations", mapper.get("augmentation"))
    if order is None or steps is None:
        raise InputError(
            "the config does not say how test images are prepared\n"
            f"  Define {MAPPER} with `augmentations` and an `image_format`."
        )
    steps = [instantiate(step) for step in [*steps, *(mapper.get("augmentation_with_crop") or ())]]
    # A single mean is broadcast over the three colours.
    channels = means if means > 1 else 3
    sizes = sizes_of(steps, f"{MAPPER}.augmentations")
    rule = input_rule(f"{MAPPER}.image_format", order, channels, "uint8", ranges, **sizes)
    if equivalent and not _follows(instantiate(mapper), rule):
        _refuse(target, "does more than its augmentation says")
    return rule


def _follows(mapper: Any, rule: InputRule) -> bool:
    image = np.random.default_rng(0).integers(0, 256, (24, 32, rule.channels), np.uint8)
    with tempfile.TemporaryDirectory() as folder, random_state_kept():
        Image.fromarray(image.squeeze()).save(file := Path(folder, "noise.png"))
        given, wanted = mapper({"file_name": str(file)}), eager_inputs(ModelInfo(rule), image)
    same_type = given["image"].dtype == wanted["image"].dtype
    return same_type and torch.equal(given["image"], wanted["image"])


def _located(target: Any) -> Any:
    if isinstance(target, str) and pydoc.locate(target) is None:
        raise InputError(f"cannot import {target}, the test mapper\n  Pass its code with --import.")
    return pydoc.locate(target) if isinstance(target, str) else target


def _check_class(target: Any) -> None:
    if not (inspect.isclass(target) and issubclass(target, DatasetMapper)):
        _refuse(target, "is not detectron2's DatasetMapper")
    for own in target.__mro__[: target.__mro__.index(DatasetMapper)]:
        # `augmentations` and `image_format` are set on each instance; a property would hide them.
        stock = {*dir(DatasetMapper), "augmentations", "image_format", "proposal_topk"}
        if changed := sorted(stock & vars(own).keys() - _HARMLESS):
            where = vars(own)[changed[0]]
            _refuse(own, f"overrides {', '.join(changed)}", where if callable(where) else own)


def _refuse(mapper: Any, reason: str, where: Any = None, settable: bool = True) -> NoReturn:
    stock = (
        f"add: {MAPPER}._target_=detectron2.data.DatasetMapper"
        if settable
        else f"write it as L(DatasetMapper)(...) in {MAPPER}."
    )
    raise InputError(
        f"the test mapper {_named(mapper, where)} {reason}, so the export could see other pixels "
        f"than your test loader gives\n  {_INTO_THE_MODEL}\n  Once it leaves them alone, {stock}"
    )


def sizes_of(steps: list, setting: str) -> dict[str, Any]:
    """The fields of an `InputRule` for the augmentations `steps`."""
    steps = [step for step in steps if not isinstance(getattr(step, "tfm", step), NoOpTransform)]
    if not steps:
        return {}
    step = steps[0]
    if len(steps) == 1 and getattr(step, "interp", None) == Image.Resampling.BILINEAR:
        if type(step) is transforms.Resize:
            return {"fixed_size": (int(step.shape[0]), int(step.shape[1]))}
        if type(step) is transforms.ResizeShortestEdge and len({*step.short_edge_length}) == 1:
            size = int(step.short_edge_length[0])
            return {"min_size": size, "max_size": int(step.max_size)} if size else {}
    listed = [
        str(step) if type(step).__module__.startswith("detectron2.") else _named(step)
        for step in steps
    ]
    raise InputError(
        f"{setting} cannot be put in a graph: {', '.join(listed)}\n"
        "  Use one bilinear ResizeShortestEdge or Resize with one size, or none.\n"
        "  Change pixels in the model's forward, where it is traced."
    )


def _named(thing: Any, where: Any = None) -> str:
    """Its name, file and line. `inspect` cannot find a class that a config file defines."""
    thing = getattr(thing, "func", thing)  # functools.partial
    thing = thing if inspect.isclass(thing) or inspect.isroutine(thing) else type(thing)
    candidates = [where, thing, *(vars(thing).values() if inspect.isclass(thing) else ())]
    code = next((inspect.unwrap(c).__code__ for c in candidates if inspect.isfunction(c)), None)
    return thing.__name__ + (f" ({code.co_filename}:{code.co_firstlineno})" if code else "")
