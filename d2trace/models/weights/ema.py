"""Finds the moving average (EMA) of the weights, which many trainers save beside the weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

_NAME = re.compile(r"(^|_)ema(_|$)", re.IGNORECASE)
_WRAPPER = re.compile(r"^((module|model|_orig_mod)\.)+")


@dataclass(frozen=True)
class Averages:
    """`place` names them in the file, and `keys` are those that lie among the model's own.

    `state` has the model's names. It is empty if the averages cannot be matched with them.
    """

    place: str
    state: Mapping[str, Tensor]
    keys: frozenset[str] = frozenset()


def asked_for(settings: Mapping, if_enabled: bool = False) -> bool | None:
    """Whether a config evaluates the averages, in the keys of D2Go and detrex; None if silent."""
    for name in settings:
        if _NAME.search(str(name)) and isinstance(settings[name], Mapping):
            section = {str(key).lower(): value for key, value in settings[name].items()}
            if not section.get("enabled", True):
                return False
            if if_enabled:
                return True
            if (used := section.get("use_ema_weights_for_eval_only")) is not None:
                return bool(used)
    return None


def is_named_in(path: str) -> bool:
    return any(map(_NAME.search, path.split(".")))


def entry_name(content: Mapping) -> str | None:
    """The entry of a checkpoint that holds averages, and not a mere setting such as `ema_decay`."""
    names = (key for key in content if _NAME.search(str(key)))
    plain = Tensor | np.ndarray | str | int | float | None
    return next(
        (key for key in names if not isinstance(content[key], plain) and content[key] != {}), None
    )


def in_entry(place: str, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> Averages:
    # Single numbers that the model lacks are the trainer's: the decay, a count of steps.
    named = {key if key in state else _WRAPPER.sub("", key): t for key, t in tensors.items()}
    named = {key: value for key, value in named.items() if key in state or value.numel() > 1}
    return Averages(place, named if named.keys() <= state.keys() else {})


def among(state: Mapping[str, Tensor]) -> Averages | None:
    """Averages under a prefix. A layer that is merely called `ema` has no twins without it."""
    flattened = {f"ema_{key.replace('.', '_')}": key for key in state}  # as mmdetection spells them
    if twins := {key: flattened[key] for key in state if key in flattened}:
        return Averages("ema_*", {twins[key]: state[key] for key in twins}, frozenset(twins))
    for prefix in dict.fromkeys(key.partition(".")[0] for key in state):
        if _NAME.search(prefix):
            keys = [key for key in state if key.startswith(f"{prefix}.")]
            found = in_entry(prefix, {key.partition(".")[2]: state[key] for key in keys}, state)
            if found.state:
                return Averages(f"{prefix}.*", found.state, frozenset(keys))
    return None
