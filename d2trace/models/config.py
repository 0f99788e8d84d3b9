"""From whatever the user calls a config to one loaded config, with its overrides applied."""

import json
import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from yacs.config import CfgNode

from d2trace.errors import InputError
from d2trace.manifest import Labels
from d2trace.models import zoo
from d2trace.models.config_scripts import builds_yacs_config, run_script
from d2trace.models.info import InputRule, ModelInfo
from d2trace.models.labels import (
    labels_of_data_set,
    labels_of_file,
    read_class_names,
    with_class_names,
)
from d2trace.models.lazy_config import PythonConfig
from d2trace.models.placeholders import do_without
from d2trace.models.projects import Project
from d2trace.models.user_code import import_user_code, listed, portable_name, put_project_on_path
from d2trace.models.yacs_config import YacsConfig
from d2trace.models.yaml_files import read_yaml


@dataclass(frozen=True)
class LoadedConfig:
    """`name` is set for presets and zoo configs, `file` for all that were not given as objects.

    `inherited_names` is the note among the info's that holds only for weights of the user's own.
    """

    settings: YacsConfig | PythonConfig
    info: ModelInfo
    file: Path | None
    name: str | None
    weights_overridden: bool
    inherited_names: str | None = None


def load_config(
    config: Any,
    overrides: Sequence[Any] = (),
    imports: Sequence[Any] = (),
    trust_code: bool = False,
    class_names: Any = None,
    without: Sequence[str] = (),
) -> LoadedConfig:
    overrides = overrides.split() if isinstance(overrides, str) else list(overrides)
    overrides = [os.fspath(word) if isinstance(word, os.PathLike) else word for word in overrides]
    imports, without = listed(imports), listed(without)
    for missing in without:
        do_without(missing)
    project = Project([import_user_code(name) for name in imports])

    file = name = None
    settings: YacsConfig | PythonConfig
    if isinstance(config, CfgNode):
        settings = YacsConfig(config, project)
    elif isinstance(config, DictConfig):
        settings = PythonConfig(config)
    elif isinstance(config, Mapping):
        settings = YacsConfig.from_settings(config, "the config", project)
    elif isinstance(config, str | os.PathLike):
        file, name = zoo.locate(os.fspath(config))
        settings = _from_file(file, project, trust_code)
    else:
        raise InputError(
            f"a config is a file, a name, a CfgNode or a LazyConfig, not {type(config).__name__}"
        )

    recorded = (name or str(file)) if file else settings.as_json()
    settings.override(overrides)
    keys = {str(word).partition("=")[0] for word in overrides}

    given_names = None if class_names is None else read_class_names(class_names)
    chosen = bool(keys & {"DATASETS.TEST", "dataloader.test.dataset.names"})
    labels, notes, inherited = _labels(settings, file, given_names, chosen)
    source = {
        "config": recorded,
        "overrides": [str(word) for word in overrides],
        "weights": None,
        "weights_sha256": None,
        "random_weights": False,
        "imports": [portable_name(name) for name in imports],
        "class_names": given_names,
        "ema": False,
        "without": without,
    }
    source = json.loads(json.dumps(source, default=str))
    rule = settings.rule()
    notes = [*settings.left_out(), *_notes_on_bands(rule), *notes]
    info = ModelInfo(rule, labels, settings.proposal_limit, source, notes=tuple(notes))
    overridden = bool(keys & {"MODEL.WEIGHTS", "train.init_checkpoint"})
    return LoadedConfig(settings, info, file, name, overridden, inherited)


def _labels(
    settings: YacsConfig | PythonConfig, file: Path | None, names: list[str] | None, chosen: bool
) -> tuple[Labels, list[str], str | None]:
    """Also the notes, and which of them says that the names may be only inherited."""
    sizes, test_set = settings.head_sizes(), settings.test_set or ""
    labels_file = file.with_suffix(".labels.json") if file else None
    if labels_file and labels_file.is_file():
        (labels, notes), inherited = labels_of_file(labels_file, sizes), False
    else:
        labels, notes = labels_of_data_set(test_set, sizes), []
        inherited = not chosen and test_set.startswith(("coco_201", "keypoints_coco_201"))
    if names is not None:
        if inherited and names != labels.class_names:
            labels = replace(labels, class_ids=[])
        return with_class_names(labels, names, sizes), notes, None
    if not (labels.class_names if sizes.things else labels.class_names or labels.semantic_names):
        if sizes.things != 0 or sizes.stuff:
            notes.append("no class names are known, so results have numbers; add --class-names")
    elif inherited:
        note = (
            f"the class names are COCO's, since the config's test set is {test_set}; if the model "
            "was trained on other classes, add --class-names"
        )
        return labels, [*notes, note], note
    return labels, notes, None


def _notes_on_bands(rule: InputRule) -> list[str]:
    if rule.channels in (1, 3) or not (rule.min_size or rule.fixed_size):
        return []
    how = (
        "as floats, with no antialiasing"
        if rule.channels > 4
        else "as bytes, with Pillow, which takes the last one for transparency"
    )
    return [
        f"the {rule.channels} channels are resized as detectron2 does it: {how}; if your own "
        "loader differs, turn the config's resize off and pass resized images"
    ]


def _from_file(file: Path, project: Project, trust_code: bool) -> YacsConfig | PythonConfig:
    if file.suffix.lower() == ".py":
        if not file.is_relative_to(zoo.zoo_folder().resolve()):
            put_project_on_path(file)
        if builds_yacs_config(file):
            script = run_script(file)
            return YacsConfig(script.cfg, Project([script, *project.modules]))
        return PythonConfig.from_file(file)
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
