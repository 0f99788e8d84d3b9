"""From whatever the user calls a config to one loaded config, with its overrides applied."""

import json
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from yacs.config import CfgNode

from d2trace.errors import InputError
from d2trace.manifest import Labels
from d2trace.models import zoo
from d2trace.models.config.imports import (
    import_user_code,
    listed,
    portable_name,
    put_project_on_path,
)
from d2trace.models.config.labels import (
    is_built_in,
    labels_of_data_sets,
    labels_of_file,
    read_class_names,
    with_class_names,
)
from d2trace.models.config.lazy_config import PythonConfig
from d2trace.models.config.placeholders import do_without
from d2trace.models.config.projects import Project
from d2trace.models.config.recipe import Recipe
from d2trace.models.config.script_text import check_script
from d2trace.models.config.scripts import run_config
from d2trace.models.config.yacs_config import YacsConfig
from d2trace.models.config.yaml_files import read_yaml
from d2trace.models.info import InputRule, ModelInfo
from d2trace.models.weights.downloads import quiet_iopath
from d2trace.settings import ModelOptions

NO_NAMES = (
    "no class names are known, so results have numbers; add --class-names, or name the data set "
    "that the model was trained on in an override"
)
_TRAINING_SETS = {"DATASETS.TRAIN", "dataloader.train.dataset.names"}
_TEST_SETS = {"DATASETS.TEST", "dataloader.test.dataset.names"}


@dataclass(frozen=True)
class LoadedConfig:
    """`name` is set for presets and zoo configs, `file` for all that were not given as objects.

    `info_for_own_weights` lacks the names of a data set that the config has only inherited.
    """

    settings: YacsConfig | PythonConfig
    info: ModelInfo
    file: Path | None
    name: str | None
    weights_overridden: bool
    info_for_own_weights: ModelInfo
    is_run: bool  # whether a training folder was named, in which `file` was found


def load_config(config: Any, options: ModelOptions) -> LoadedConfig:
    overrides = options.overrides
    overrides = overrides.split() if isinstance(overrides, str) else list(overrides)
    overrides = [os.fspath(word) if isinstance(word, os.PathLike) else word for word in overrides]
    imports, without = listed(options.imports), listed(options.without)
    given_names = None if options.class_names is None else read_class_names(options.class_names)
    for missing in without:
        do_without(missing)
    project = Project([import_user_code(name) for name in imports])
    imports = [portable_name(name) for name in imports]  # before a config can change the folder

    file = name = None
    is_run = False
    settings: YacsConfig | PythonConfig
    if isinstance(config, CfgNode):
        settings = YacsConfig(config, project)
    elif isinstance(config, DictConfig):
        settings = PythonConfig(config)
    elif isinstance(config, Mapping):
        settings = YacsConfig.from_settings(config, "the config", project)
    elif isinstance(config, str | os.PathLike):
        file, name = zoo.locate(os.fspath(config))
        is_run = name is None and Path(config).expanduser().is_dir()
        if is_run and file.suffix.lower() == ".py" and not options.trust_code:
            raise InputError(
                f"the config in that folder is {file.name}, which is Python code\n"
                "  If you trust it, add --trust-code."
            )
        with quiet_iopath():
            settings = _from_file(file, project, options.trust_code)
    else:
        raise InputError(
            f"a config is a file, a name, a CfgNode or a LazyConfig, not {type(config).__name__}"
        )

    recorded = (name or str(file)) if file else settings.as_json()
    settings.override(overrides)
    keys = {str(word).partition("=")[0] for word in overrides}

    if file and file.suffix.lower() == ".py" and isinstance(settings, YacsConfig):
        check_script(file, keys, has_predictor=bool(settings.project.predictors()))
    source = {
        "config": recorded,
        "overrides": [str(word) for word in overrides],
        "weights": None,
        "weights_sha256": None,
        "random_weights": False,
        "imports": imports,
        "class_names": given_names and given_names.class_names,
        "ema": False,
        "without": without,
    }
    source = json.loads(json.dumps(source, default=str))
    rule = settings.rule()

    def info_with(training_set: str | None, test_set: str | None) -> ModelInfo:
        labels, notes = _labels(settings, file, given_names, training_set, test_set)
        notes = [*settings.notes(), *_notes_on_pixels(rule, keys, settings.PIXEL_TYPE), *notes]
        evaluation = settings.augments, bool(settings.evaluates_ema)
        info = ModelInfo(rule, labels, settings.proposal_limit, source, (), (*notes,), *evaluation)
        return replace(info, recipe=Recipe(settings))

    training_set, test_set = settings.training_set, settings.test_set
    if keys & _TEST_SETS and not keys & _TRAINING_SETS:
        training_set = test_set  # the user has named the classes
    info = own = info_with(training_set, test_set)
    if not keys & (_TEST_SETS | _TRAINING_SETS):
        named = _own_data_keys(settings, file, name)
        if "TRAIN" not in named:
            keeps_test_set = "TEST" in named or not is_built_in(test_set)
            own = info_with(
                None if is_built_in(training_set) else training_set,
                test_set if keeps_test_set else None,
            )
    overridden = bool(keys & {"MODEL.WEIGHTS", "train.init_checkpoint"})
    return LoadedConfig(settings, info, file, name, overridden, own, is_run)


def _own_data_keys(settings: YacsConfig | PythonConfig, file: Path | None, name: Any) -> set[str]:
    """The keys of DATASETS that cannot be left over from a zoo config that it was started from."""
    if name or isinstance(settings, PythonConfig):
        return set() if name else {"TRAIN", "TEST"}
    if file is None or file.suffix.lower() == ".py" or _is_pickle(file):
        return set()
    return set(read_yaml(file, without_zoo=True).get("DATASETS") or ())


def _labels(
    settings: YacsConfig | PythonConfig,
    file: Path | None,
    names: Labels | None,
    training_set: str | None,
    test_set: str | None,
) -> tuple[Labels, list[str]]:
    """Also the notes."""
    sizes = settings.head_sizes()
    labels_file = file.with_suffix(".labels.json") if file else None
    if labels_file and labels_file.is_file():
        is_preset = labels_file.parent == zoo.PRESETS.resolve()
        labels = labels_of_file(labels_file, sizes, must_fit=names is None and not is_preset)
    else:
        labels = labels_of_data_sets(training_set, test_set, sizes)
        if names is not None and names.class_names != labels.class_names and is_built_in(test_set):
            labels = replace(labels, class_ids=[])
    if names is not None:
        return with_class_names(labels, names, sizes), []
    known = labels.class_names if sizes.things else labels.class_names or labels.semantic_names
    if not known and (sizes.things != 0 or sizes.stuff):
        return labels, [NO_NAMES]
    return labels, []


def _notes_on_pixels(rule: InputRule, overridden: set[str], key: str) -> list[str]:
    notes = []
    if rule.ranges and key not in overridden:
        notes.append(
            "by its config, the model was trained on 16-bit or float values, so it takes float32; "
            f"if it was given 8-bit images, add {key}=uint8"
        )
    if rule.channels in (2, 4) and not rule.ranges and (rule.min_size or rule.fixed_size):
        notes.append(
            f"the {rule.channels} channels are resized as detectron2 resizes bytes, with the last "
            f"one as transparency; if your own loader resizes floats, add {key}=float32"
        )
    return notes


def _from_file(file: Path, project: Project, trust_code: bool) -> YacsConfig | PythonConfig:
    if file.suffix.lower() == ".py":
        if file.is_relative_to(zoo.zoo_folder().resolve()):
            return PythonConfig.from_file(file)
        put_project_on_path(file)
        cfg, script = run_config(file)
        if isinstance(cfg, DictConfig):
            return PythonConfig(cfg, str(file))
        return YacsConfig(cfg, Project([script, *project.modules]))
    if file.is_file() and _is_pickle(file):
        return _unpickled(file, project, trust_code)
    settings = read_yaml(file)
    model = settings.get("model")
    if not (isinstance(model, dict) and "_target_" in model):
        return YacsConfig.from_settings(
            read_yaml(file, True) if trust_code else settings, str(file), project
        )
    if not trust_code:
        raise InputError(
            f"{file} is a saved LazyConfig, which names Python code to run\n"
            "  If you trust the file, add --trust-code; or pass the .py config it came from."
        )
    # detectron2 writes this beside it when YAML cannot hold the config, as with a lambda.
    if (whole := file.with_name(f"{file.name}.pkl")).is_file():
        return _unpickled(whole, project, trust_code)
    return PythonConfig.from_file(file)


def _is_pickle(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(1) == b"\x80"


def _unpickled(file: Path, project: Project, trust_code: bool) -> YacsConfig | PythonConfig:
    if not trust_code:
        raise InputError(
            f"{file} is a pickle, and reading one runs Python code\n"
            "  If it is a config that you trust, add --trust-code. Weights go after --weights."
        )
    try:
        content = pickle.loads(file.read_bytes())
    except Exception as error:  # a pickle can raise nearly anything
        raise InputError(
            f"cannot read the pickled config {file}: {type(error).__name__}: {error}\n"
            "  Pass the .yaml or .py config that it came from."
        ) from error
    if isinstance(content, DictConfig):
        return PythonConfig(content, str(file))
    if not isinstance(content, CfgNode):
        raise InputError(f"{file} holds no config\n  A checkpoint goes after --weights.")
    return YacsConfig.from_settings(content, str(file), project, whole=True)
