"""Gives `--score-threshold S` its one meaning: the model as built with S in its config."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from d2trace.capture.own_code.discovery import own_functions
from d2trace.capture.threshold.constant import ATTRIBUTE, final_holders, threshold_holders
from d2trace.errors import InputError
from d2trace.models.handed_over import resolve
from d2trace.models.info import ModelInfo
from d2trace.models.zoo import require_detectron2
from d2trace.settings import ModelOptions

# Each of detectron2's heads has keys of these names, for these attributes.
_STOCK_KEYS = {"SCORE_THRESH_TEST": ATTRIBUTE, "NMS_THRESH_TEST": "test_nms_thresh"}
_STOCK_HEADS = ("MODEL.ROI_HEADS", "MODEL.RETINANET")
_A_THRESHOLD = re.compile(r"MODEL\..*(THRESH|_TH(_|$))")


def resolve_at(
    threshold: float | None,
    given: Any,
    config: Any,
    options: ModelOptions,
    may_augment: bool = False,
) -> tuple[nn.Module, ModelInfo]:
    """As `resolve`. For the model that this gives, `working_copy` can set `threshold`."""
    require_detectron2()
    model, info = resolve(given, config, options, may_augment)
    is_live = bool(info.source.get("live"))
    if not is_live:
        _refuse_idle_overrides(model, info)
    keys, copy = _dependence(model, info, threshold)
    if copy and threshold not in (None, final_holders(model)[-1].test_score_thresh):
        if is_live or not keys:
            raise _cannot_set(copy)
        words = options.overrides
        words = words.split() if isinstance(words, str) else list(words)
        words += [f"{key}={float(threshold or 0)!r}" for key in keys]
        model, info = resolve(given, config, replace(options, overrides=words), may_augment)
    return model, replace(info, threshold_copy=copy)


def check_settable(module: nn.Module, threshold: float | None) -> None:
    """For a module that has no config."""
    if (holders := final_holders(module)) and threshold not in (
        None,
        holders[-1].test_score_thresh,
    ):
        from d2trace.capture.threshold.copies import copy_by_reading

        if copy := copy_by_reading(module):
            raise _cannot_set(copy)


def _cannot_set(copy: str) -> InputError:
    return InputError(
        f"the score threshold cannot be set once this model is built: it {copy}\n"
        "  Leave the option out, and build the model with that threshold."
    )


def _dependence(
    model: nn.Module, info: ModelInfo, threshold: float | None
) -> tuple[list[str], str | None]:
    """The config's keys for the threshold, if they were needed, and the model's copy of it."""
    from d2trace.capture.threshold.copies import Builds, copy_by_config, copy_by_reading

    if not (final := final_holders(model)):
        return [], None
    keys, copy = list[str](), None
    if own_functions(model) or _may_pass_it_on(info):
        with suppress(Exception):  # a config that came with a live model need not build
            builds = info.recipe and Builds(info.recipe, model)
            if builds and (found := builds.keys_of(ATTRIBUTE)):
                keys, copy = found, copy_by_config(model, builds, found)
        copy = copy if keys else copy_by_reading(model)
    earlier = [one.test_score_thresh for one in threshold_holders(model) if one not in final]
    if threshold in earlier:  # once they are equal, nothing tells them apart
        raise InputError(
            f"an earlier step of this model has a threshold of {threshold:g} too\n"
            f"  Give a slightly different one, such as {(threshold or 0) + 1e-6:g}."
        )
    return keys, copy


def _may_pass_it_on(info: ModelInfo) -> bool:
    """Whether the user's code or config may give the threshold to another of the stock layers."""
    if any(not name.startswith("detectron2.") for name in info.source.get("imports", ())):
        return True
    values = info.recipe.values() if info.recipe else {}
    texts = (f"{key} {value}".lower() for key, value in values.items() if isinstance(value, str))
    return any("${" in text and "thresh" in text for text in texts)


def _refuse_idle_overrides(model: nn.Module, info: ModelInfo) -> None:
    """For the threshold of a head that this model does not have."""
    from d2trace.capture.threshold.copies import Builds
    from d2trace.models.config.yacs_config import is_stock_key

    if info.recipe is None:
        return
    given = {word.partition("=")[0] for word in info.source["overrides"]}
    values, holders = info.recipe.values(), final_holders(model)
    for name, attribute in _STOCK_KEYS.items():
        held = getattr(holders[-1], attribute, None) if holders else None
        for key in sorted(given & {f"{head}.{name}" for head in _STOCK_HEADS}):
            if values[key] == held:
                continue
            builds = Builds(info.recipe, model)
            right = builds.keys_of(attribute) or [
                one for one in builds.numbers if _A_THRESHOLD.match(one) and not is_stock_key(one)
            ]
            if given.isdisjoint(right) and not builds.has_effect(key):
                advice = f"It reads {' and '.join(right)}." if right else "Leave it out."
                raise InputError(f"the override {key} has no effect on this model\n  {advice}")
