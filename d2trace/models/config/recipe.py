"""Builds a config's model again with other numbers, to see what each of them does."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from d2trace.models.config.lazy_config import PythonConfig
from d2trace.models.config.yacs_config import YacsConfig
from d2trace.models.repairs import repaired_constructors
from d2trace.models.weights.random_weights import ZerosForEmpty
from d2trace.tracing.state import random_state_kept


class Recipe:
    """It holds the user's code, so it is shared by copies of a model, and left out of pickles."""

    def __init__(self, settings: YacsConfig | PythonConfig) -> None:
        self._settings = settings

    def __deepcopy__(self, _memo: Any) -> "Recipe":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def values(self) -> dict[str, Any]:
        """By key. A reference to another key is the text `${...}`."""
        cfg = self._settings.cfg
        return dict(_leaves(OmegaConf.to_container(cfg) if isinstance(cfg, DictConfig) else cfg))

    def build(self, numbers: Mapping[str, float]) -> nn.Module:
        """With untrained weights, the same each time. The model is given these very objects."""
        settings, folder = copy.copy(self._settings), os.getcwd()
        cfg = settings.cfg = copy.deepcopy(settings.cfg)
        for key, number in numbers.items():
            *sections, name = key.split(".")
            node: Any = cfg
            for section in sections:
                node = node[int(section) if OmegaConf.is_list(node) else section]
            node[name] = number
        try:
            with random_state_kept(), ZerosForEmpty(), repaired_constructors():
                torch.default_generator.manual_seed(0)
                return settings.instantiate()
        finally:
            os.chdir(folder)


def _leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            value = {index: item for index, item in enumerate(value) if isinstance(item, Mapping)}
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        elif isinstance(key, str) and "." not in key:
            yield f"{prefix}{key}", value
