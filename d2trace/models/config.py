"""From whatever the user calls a config to one loaded config, with its overrides applied."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from omegaconf import DictConfig

from d2trace.errors import InputError
from d2trace.models import zoo
from d2trace.models.info import ModelInfo
from d2trace.models.labels import labels_of_data_set, labels_of_file
from d2trace.models.lazy_config import PythonConfig
from d2trace.models.user_code import config_adders, import_user_code, portable_name
from d2trace.models.yacs_config import YacsConfig
from d2trace.models.yaml_files import read_yaml


@dataclass(frozen=True)
class LoadedConfig:
    """`name` is set for presets and zoo configs, `file` for all that were not given as objects."""

    settings: YacsConfig | PythonConfig
    info: ModelInfo
    file: Path | None
    name: str | None
    weights_overridden: bool


def load_config(
    config: Any,
    overrides: Sequence[Any] = (),
    imports: Sequence[Any] = (),
    trust_code: bool = False,
) -> LoadedConfig:
    overrides = overrides.split() if isinstance(overrides, str) else list(overrides)
    overrides = [os.fspath(word) if isinstance(word, os.PathLike) else word for word in overrides]
    names = [imports] if isinstance(imports, str | os.PathLike) else imports
    imports = [os.fspath(name) for name in names]
    modules = [import_user_code(name) for name in imports]

    file = name = None
    settings: YacsConfig | PythonConfig
    if isinstance(config, CfgNode):
        settings = YacsConfig(config)
    elif isinstance(config, DictConfig):
        settings = PythonConfig(config)
    elif isinstance(config, Mapping):
        settings = YacsConfig.from_settings(config, "the config", config_adders(modules))
    elif isinstance(config, str | os.PathLike):
        file, name = zoo.locate(os.fspath(config))
        settings = _from_file(file, modules, trust_code)
    else:
        raise InputError(
            f"a config is a file, a name, a CfgNode or a LazyConfig, not {type(config).__name__}"
        )

    recorded = (name or str(file)) if file else settings.as_json()
    settings.override(overrides)
    keys = {str(word).partition("=")[0] for word in overrides}

    labels_file = file.with_suffix(".labels.json") if file else None
    if labels_file and labels_file.is_file():
        labels = labels_of_file(labels_file, settings.head_sizes())
    else:
        labels = labels_of_data_set(settings.test_set, settings.head_sizes())
    source = {
        "config": recorded,
        "overrides": [str(word) for word in overrides],
        "weights": None,
        "weights_sha256": None,
        "random_weights": False,
        "imports": [portable_name(name) for name in imports],
    }
    source = json.loads(json.dumps(source, default=str))
    info = ModelInfo(settings.rule(), labels, settings.proposal_limit, source)
    overridden = bool(keys & {"MODEL.WEIGHTS", "train.init_checkpoint"})
    return LoadedConfig(settings, info, file, name, overridden)


def _from_file(file: Path, modules: list, trust_code: bool) -> YacsConfig | PythonConfig:
    if file.suffix.lower() == ".py":
        return PythonConfig.from_file(file)
    settings = read_yaml(file, trust_code)
    model = settings.get("model")
    if not (isinstance(model, dict) and "_target_" in model):
        return YacsConfig.from_settings(settings, str(file), config_adders(modules))
    if not trust_code:
        raise InputError(
            f"{file} is a saved LazyConfig, which names Python code to run\n"
            "  If you trust the file, add --trust-code; or pass the .py config it came from."
        )
    return PythonConfig.from_file(file)
