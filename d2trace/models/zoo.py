"""Finds configs by name: detectron2's model zoo, and our own presets."""

import difflib
from importlib.util import find_spec
from pathlib import Path

from d2trace.errors import InputError
from d2trace.models.runs.files import checkpoints_in, config_in

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the presets inside the package; a checkout holds them beside it.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
DEMO_WEIGHTS = _PACKAGE / "demo" / "demo.safetensors"
DEMO_IMAGE = _PACKAGE / "demo" / "shapes.png"

_NOT_DETECTORS = ("Base-", "common/", "quick_schedules/", "mmdet_", "torchvision_imagenet")


def require_detectron2(without_it: str = "") -> Path:
    """Its folder. `without_it` says what can be done on a machine that lacks it."""
    for name in ("torch", "torchvision", "detectron2"):
        if (spec := find_spec(name)) is None or spec.origin is None:
            raise InputError(
                f"{name} is not installed, and building a model needs it\n"
                f"  See https://detectron2.readthedocs.io/tutorials/install.html{without_it}"
            )
        folder = Path(spec.origin).parent
    return folder


def zoo_folder() -> Path:
    # Not through detectron2.model_zoo, which is slow to import and needs pkg_resources.
    return require_detectron2() / "model_zoo" / "configs"


def detection_configs() -> list[str]:
    """The names of the zoo configs that describe a whole detector or segmenter."""
    folder = zoo_folder()
    files = [*folder.rglob("*.yaml"), *folder.rglob("*.py")]
    names = sorted(file.relative_to(folder).as_posix() for file in files)
    return [name for name in names if not any(part in name for part in _NOT_DETECTORS)]


def preset_names() -> list[str]:
    return sorted(file.stem for file in PRESETS.glob("*.yaml"))


def locate(config: str) -> tuple[Path, str | None]:
    """The file that `config` stands for, and its name if it is a preset or in the zoo."""
    file, zoo = Path(config).expanduser(), zoo_folder()
    if not file.is_file():
        candidates = [PRESETS / config, PRESETS / f"{config}.yaml"]
        candidates += [zoo / f"{config}{suffix}" for suffix in ("", ".yaml", ".py")]
        found = next((candidate for candidate in candidates if candidate.is_file()), None)
        if config and file.is_dir() and (found is None or config != file.as_posix()):
            found = config_in(file)
        elif file.is_dir() and found and checkpoints_in(file):
            raise InputError(
                f"{config} is both a folder here and a config that comes with d2trace\n"
                f"  Write ./{config} for the folder, or {found} for the other."
            )
        if found is None:
            raise InputError(_not_found(config))
        file = found
    real = file.resolve()
    if real.parent == PRESETS.resolve():
        return real, real.stem
    if real.is_relative_to(zoo.resolve()):
        return real, real.relative_to(zoo.resolve()).as_posix()
    return file.absolute(), None


def checkpoint_url(name: str) -> str | None:
    """Where the trained weights of a zoo config are, if the zoo has any."""
    try:
        from detectron2 import model_zoo
    except ImportError as error:
        raise InputError(
            f"cannot look up the checkpoint of {name}: {error}\n"
            "  Pass --weights FILE, or run: pip install 'setuptools<82'"
        ) from error
    try:
        return model_zoo.get_checkpoint_url(name)
    except RuntimeError:
        return None


def _not_found(config: str) -> str:
    names = [*preset_names(), *detection_configs()]
    near = [name for name in names if Path(name).stem == Path(config).stem]
    near = near or difflib.get_close_matches(config, names, n=3)
    hint = f"Did you mean {' or '.join(near)}?" if near else f"Presets: {', '.join(preset_names())}"
    return f"config {config} is not a file, a folder, a preset or a model-zoo name\n  {hint}"
