"""From a config and weights to an ordinary detectron2 model in eval mode."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from d2trace.errors import InputError, tell
from d2trace.models import zoo
from d2trace.models.config.imports import describe_failure, next_step, prepare_imports
from d2trace.models.further_inputs import with_inputs
from d2trace.models.info import INFO_ATTRIBUTE, ModelInfo
from d2trace.models.runs.files import FINAL, SAVED_CONFIG, checkpoint_in
from d2trace.settings import ModelOptions
from d2trace.shell import typed

if TYPE_CHECKING:
    from torch import nn

    from d2trace.models.config.loading import LoadedConfig
    from d2trace.models.weights.checkpoints import Checkpoint

ClassNames = str | os.PathLike | Sequence[str] | None

_SEED = 0
_NEXT_STEP = "Pass --weights FILE_OR_URL, or --random-weights to try the export without any."


@contextmanager
def _working_folder_kept() -> Iterator[None]:
    """The user's code may call `os.chdir`. That holds while its model is built, and no longer."""
    start = os.getcwd()
    try:
        yield
    finally:
        if os.getcwd() != start:
            os.chdir(start)


@_working_folder_kept()
def describe(config: Any, options: ModelOptions, own_weights: bool = False) -> ModelInfo:
    """What `config` says about a model, without building it."""
    loaded = _load(config, options)
    return loaded.info_for_own_weights if own_weights else loaded.info


def build_model(
    config: Any,
    weights: str | os.PathLike | None = None,
    overrides: Sequence[Any] = (),
    *,
    random_weights: bool = False,
    imports: Sequence[Any] = (),
    trust_code: bool = False,
    device: Any = "cpu",
    class_names: ClassNames = None,
    ema: bool = False,
    without: Sequence[str] = (),
    inputs: Mapping[str, Any] | None = None,
) -> "nn.Module":
    """Build the model of `config`: a training folder, a file, a name, a CfgNode or a LazyConfig.

    Weights that are absent or do not fit are an `InputError`. `config` and the caller's random
    state stay as they were. The model carries a `ModelInfo` as `model.d2trace_info`.
    `class_names` is a list, "a,b,c", a text file or a COCO file. `ema` takes the checkpoint's
    averaged weights, also where the config does not ask for them.
    `without` names modules, such as a CUDA extension, that the imported code must do without.
    `inputs` are further keys of the model's input dict: a value that an export fixes, or an
    example of a tensor, which becomes an input of the graph.
    """
    options = ModelOptions(
        weights=weights,
        overrides=overrides,
        random_weights=random_weights,
        imports=imports,
        trust_code=trust_code,
        class_names=class_names,
        ema=ema,
        without=without,
        inputs=inputs,
    )
    model = build(config, options)
    try:
        return model.to(device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use device {device}: {error}") from error


@_working_folder_kept()
def build(config: Any, options: ModelOptions) -> "nn.Module":
    weights, random_weights, ema = options.weights, options.random_weights, options.ema
    if random_weights and weights is not None:
        raise InputError("both --weights and --random-weights were given\n  Choose one.")
    if random_weights and ema:
        raise InputError("--ema chooses among a checkpoint's weights\n  Pass --weights with it.")
    start = os.getcwd()
    loaded = _load(config, options)

    import torch

    from d2trace.models.config.lazy_config import PythonConfig
    from d2trace.models.weights.checkpoints import read_checkpoint
    from d2trace.models.weights.fingerprint import state_digest
    from d2trace.models.weights.loading import load_weights
    from d2trace.models.weights.random_weights import ZerosForEmpty, initialise
    from d2trace.models.weights.saved import info_for

    source = {**loaded.info.source, "random_weights": random_weights, "ema": ema}
    checkpoint = None
    if not random_weights:
        if weights is None and (weights := _of_the_run(loaded)):
            tell(_what_was_taken(loaded, weights))
        location = _default_weights(loaded) if weights is None else os.fspath(weights)
        is_given = weights is not None or loaded.weights_overridden
        if is_given and os.getcwd() != start and "://" not in location:
            location = os.path.join(start, os.path.expanduser(location))
        checkpoint = read_checkpoint(location, options.trust_code)
        if not (is_given or loaded.name):
            _refuse_starting_point(loaded, checkpoint)
        if "://" not in location:
            location = os.path.abspath(os.path.expanduser(location))
        # The demo's weights go with its name, wherever d2trace is installed.
        shipped = loaded.name == "demo" and location == str(zoo.DEMO_WEIGHTS)
        source.update(weights=None if shipped else location, weights_sha256=checkpoint.sha256)

    if checkpoint is not None and not checkpoint.from_zoo:
        loaded = replace(loaded, info=loaded.info_for_own_weights)
        loaded = replace(loaded, info=_with_names_of_the_run(loaded, Path(location), checkpoint))
    notes = list(loaded.info.notes)

    if checkpoint is not None and checkpoint.whole is not None:
        if ema:
            checkpoint.averaged()  # says that it has none
        model, info = checkpoint.whole, replace(loaded.info, notes=tuple(notes))
        info = info_for(model, checkpoint.name, info, options.class_names is not None)
    else:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(_SEED)
            with ZerosForEmpty() if checkpoint is None else nullcontext():
                model, repairs = _instantiate(loaded)
            if checkpoint is None:
                with _as_its_own_failure():
                    initialise(model, loaded.info)
            else:
                checkpoint = checkpoint.fitted(model.state_dict())
                if ema or _wants_averages(checkpoint, loaded.settings.evaluates_ema):
                    checkpoint, source["ema"] = checkpoint.averaged(), True
                notes += load_weights(model, checkpoint, isinstance(loaded.settings, PythonConfig))
        info = replace(loaded.info, reference_notes=repairs, notes=tuple(notes))
    info = replace(info, source={**source, "state_sha256": state_digest(model)})
    setattr(model, INFO_ATTRIBUTE, info)
    return model.cpu().eval()


@_working_folder_kept()
def blank_model(config: Any) -> "nn.Module":
    """As its constructors leave it."""
    return _instantiate(_load(config, ModelOptions()))[0]


@contextmanager
def _as_its_own_failure() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"the model itself fails on a trial image: {describe_failure(error)}\n"
            "  Check the settings that this line reads, and that test images are large enough for "
            "it. Give a layer that needs CUDA a pure-torch form."
        ) from error


def _load(config: Any, options: ModelOptions) -> "LoadedConfig":
    prepare_imports(options.imports, options.without)
    zoo.require_detectron2()
    from d2trace.models.config.loading import load_config

    loaded = load_config(config, options)
    return replace(
        loaded,
        info=with_inputs(loaded.info, options.inputs),
        info_for_own_weights=with_inputs(loaded.info_for_own_weights, options.inputs),
    )


def _of_the_run(loaded: "LoadedConfig") -> Path | None:
    """The checkpoint of a training folder, or beside a saved config that names no trained one."""
    from d2trace.models.config.labels import is_built_in

    file, named, data = loaded.file, loaded.settings.weights, loaded.settings.training_set
    if file is None or loaded.weights_overridden:
        return None
    is_from_elsewhere = "://" in named and data and not is_built_in(data)
    only_starts = not named or _is_backbone(named) or is_from_elsewhere
    is_beside = file.name == SAVED_CONFIG and only_starts and file.with_name(FINAL).is_file()
    return checkpoint_in(file.parent, named) if loaded.is_run or is_beside else None


def _what_was_taken(loaded: "LoadedConfig", weights: Path) -> str:
    assert loaded.file
    other = weights.with_name("model_best.pth")
    choice = f"; for {other.name}, add --weights" * (other != weights and other.is_file())
    return f"took {loaded.file.name} and {weights.name} from {weights.parent}{choice}"


def _with_names_of_the_run(
    loaded: "LoadedConfig", weights: Path, checkpoint: "Checkpoint"
) -> ModelInfo:
    from d2trace.models.config.loading import NO_NAMES
    from d2trace.models.runs.names import recorded_labels

    info, weights = loaded.info, Path(str(weights).partition("::")[0])
    origin: Path | None = None
    sizes = loaded.settings.head_sizes()
    if NO_NAMES in info.notes and (found := recorded_labels(weights, checkpoint.sha256, sizes)):
        notes = tuple(note for note in info.notes if note != NO_NAMES)
        info, origin = replace(info, labels=found[0], notes=notes), found[1]
    if (names := info.labels.class_names or info.labels.semantic_names) and (
        origin or loaded.is_run
    ):
        listed = ", ".join(names[:10]) + f" and {len(names) - 10} more" * (len(names) > 10)
        tell(f"the classes are {listed}" + f", by {origin}" * bool(origin))
    return info


def _is_backbone(weights: str) -> bool:
    return "ImageNetPretrained" in weights or "/pycls/" in weights


def _refuse_starting_point(loaded: "LoadedConfig", checkpoint: "Checkpoint") -> None:
    from d2trace.models.config.labels import is_built_in
    from d2trace.models.config.script_text import replaces_its_weights
    from d2trace.models.config.yacs_config import YacsConfig

    file, data = loaded.file, loaded.settings.training_set
    is_script = isinstance(loaded.settings, YacsConfig) and file and file.suffix.lower() == ".py"
    is_from_elsewhere = checkpoint.from_zoo and data and not is_built_in(data)
    if is_from_elsewhere or (file and is_script and replaces_its_weights(file)):
        raise InputError(
            f"{file or 'the config'} names {checkpoint.name}, which its training only starts from\n"
            "  Pass the checkpoint that you evaluated with --weights."
        )


def _wants_averages(checkpoint: "Checkpoint", configured: bool | None) -> bool:
    """Where --ema was not given."""
    if checkpoint.is_chosen:
        return False
    plain = f"--weights {typed(f'{checkpoint.location}::plain')}"
    if configured and not checkpoint.averages:
        raise InputError(
            f"the config evaluates EMA weights, and {checkpoint.name} holds only one set\n"
            f"  If that is the one you mean, pass {plain}"
        )
    if configured is None and checkpoint.averages:
        raise InputError(
            f"{checkpoint.name} also holds EMA weights ({checkpoint.averages.place}), and the "
            f"config does not say which were evaluated\n  Add --ema for those, or pass {plain}"
        )
    return bool(configured)


def _instantiate(loaded: "LoadedConfig") -> tuple["nn.Module", tuple[str, ...]]:
    from d2trace.models.repairs import make_runnable, repaired_constructors

    try:
        with repaired_constructors() as notes:
            model = loaded.settings.instantiate()
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, KeyError) and "registry" in str(error):
            raise InputError(
                f"{error.args[0]}\n  If your own code registers it, add --import MODULE_OR_FILE."
            ) from error
        raise InputError(
            f"detectron2 cannot build the model of {loaded.file or 'this config'}\n"
            f"  {describe_failure(error)}\n  "
            + next_step(error, "Check the settings that this line reads.")
        ) from error
    notes += [
        f"{name} was left out, so the model ran the path that it has for doing without"
        for name in loaded.info.source["without"]
    ]
    return model.eval(), (*notes, *make_runnable(model))


def _default_weights(loaded: "LoadedConfig") -> str:
    named, what = loaded.settings.weights, loaded.name or loaded.file or "the config"
    if loaded.weights_overridden and named:
        return named
    if loaded.name == "demo":
        return str(zoo.DEMO_WEIGHTS)
    if loaded.name and "/" in loaded.name and (url := zoo.checkpoint_url(loaded.name)):
        return url
    # A training run's config.yaml names the weights it started from, not those it produced.
    finals = [loaded.file.with_name(FINAL)] if loaded.file else []
    if loaded.file and not loaded.name and loaded.file.suffix == ".py":
        finals.append(Path(loaded.settings.output_folder, FINAL))
    for final in finals if named else ():
        if final.is_file() and not (os.path.isfile(named) and final.samefile(named)):
            where = "beside it" if final is finals[0] else "in its output folder"
            raise InputError(
                f"{what} names the weights {named}, but {final.name} lies {where}\n"
                f"  Say which you mean, for example: --weights {final}"
            )
    if not named:
        raise InputError(f"no weights: {what} names none\n  {_NEXT_STEP}")
    if _is_backbone(named):
        raise InputError(
            f"no trained weights: {what} names only an ImageNet backbone ({named})\n  {_NEXT_STEP}"
        )
    return named
