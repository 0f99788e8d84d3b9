"""A whole pickled model, as `d2trace.save_model` writes it, in the place of a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from d2trace.errors import InputError
from d2trace.models.info import INFO_ATTRIBUTE, ModelInfo

MARK = "d2trace_whole_model"
_BUILD_THE_MODEL = ("MODEL.", "TEST.DETECTIONS_PER_IMAGE", "TEST.KEYPOINT", "model.", "model=")
_BUT_NOT = ("MODEL.WEIGHTS", "MODEL.DEVICE")


def whole_model_in(content: Any) -> nn.Module | None:
    marked = isinstance(content, Mapping) and content.get(MARK) is True
    return content["model"] if marked and isinstance(content["model"], nn.Module) else None


def info_for(model: nn.Module, name: str, info: ModelInfo, names_given: bool) -> ModelInfo:
    """The config's `info`, once it is known that nothing that was asked for would be ignored."""
    own: ModelInfo | None = getattr(model, INFO_ATTRIBUTE, None)
    built_with = _model_settings(own.source.get("overrides", ())) if own else []
    for key, value in _model_settings(info.source.get("overrides", ())):
        if (key, value) not in built_with:
            raise InputError(
                f"{name} holds a whole model, which {key} cannot change\n"
                "  Leave it out. For the score threshold, use --score-threshold."
            )
    note = f"{name} holds a whole model; the config only says how images are prepared"
    info = replace(info, notes=(*info.notes, note), recipe=None)
    if own is None:
        return info
    if (own.rule.channel_order, own.rule.channels) != (info.rule.channel_order, info.rule.channels):
        raise InputError(
            f"{name} takes {own.rule.channel_order} images, and this config gives "
            f"{info.rule.channel_order}\n  Use the config that the model was built from."
        )
    if own.rule.ranges and not info.rule.ranges:  # its pixel mean is its own, not the config's
        info = replace(info, rule=replace(info.rule, ranges=own.rule.ranges, dtype="float32"))
    labels = info.labels if names_given else own.labels
    return replace(info, labels=labels, reference_notes=own.reference_notes)


def _model_settings(overrides: Any) -> list[tuple[str, str]]:
    words = [str(word) for word in overrides]
    return [
        (word, "" if "=" in word else following)
        for word, following in zip(words, [*words[1:], ""])
        if word.startswith(_BUILD_THE_MODEL) and not word.startswith(_BUT_NOT)
    ]
