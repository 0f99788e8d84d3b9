"""Finds a run's config and checkpoint, and stops where there could be two answers."""

import re
from pathlib import Path

from d2trace.errors import InputError
from d2trace.models.runs.log import sessions_in, sessions_since
from d2trace.shell import typed

SAVED_CONFIG, FINAL = "config.yaml", "model_final.pth"  # as detectron2 names them
_NUMBERED = re.compile(r"model_\d{7}\.pth")
_SETS_A_MODEL = re.compile(rb"^(\xef\xbb\xbf)?(MODEL|model|_BASE_) *:", re.MULTILINE)


def checkpoints_in(folder: Path) -> list[Path]:
    return _files(folder, ".pth", ".pt", ".safetensors") or _files(folder, ".pkl")


def config_in(folder: Path) -> Path:
    yamls = [f for f in _files(folder, ".yaml", ".yml") if _SETS_A_MODEL.search(f.read_bytes())]
    if len(configs := yamls or _files(folder, ".py")) == 1:
        return configs[0]
    if folder / SAVED_CONFIG in configs and any(
        "Full config saved to" in session.text for session in sessions_in(folder)
    ):
        return folder / SAVED_CONFIG
    if configs:
        raise _which(f"{folder} holds several configs: {_listed(configs)}", "--config", configs[0])
    if runs := [one for one in sorted(folder.iterdir()) if (one / SAVED_CONFIG).is_file()]:
        raise _which(f"{folder} holds no config, but runs do: {_listed(runs)}", "--config", runs[0])
    raise InputError(
        f"the folder {folder} holds no config\n  Pass the config or script that you trained with "
        "to --config, and the checkpoint to --weights."
    )


def checkpoint_in(folder: Path, named: str) -> Path:
    """The final one, or else the last. `named` are the weights that the run's config names."""
    files, final = checkpoints_in(folder), folder / FINAL
    if not files:
        raise InputError(f"the folder {folder} holds no checkpoint\n  Pass one with --weights.")
    last = _last_saved(folder)
    if final in files and not (last and _NUMBERED.fullmatch(last.name)):
        chosen = final
    elif last in files and final not in files:
        chosen = last
    elif last:
        cause = f"training went on after {FINAL}" if final in files else "it is missing"
        raise _which(
            f"the last checkpoint of {folder} is {last.name}, and {cause}", "--weights", files[-1]
        )
    elif len(files) == 1 or all(_NUMBERED.fullmatch(one.name) for one in files):
        chosen = files[-1]
    else:
        cause = f"{folder} holds {_listed(files)}, and does not say which is the last"
        raise _which(cause, "--weights", files[-1])

    if named and "://" not in named and (other := folder / Path(named).name) in files:
        is_from_here = Path(named).parent.name in ("", folder.resolve().name)
        if other != chosen and is_from_here:
            cause = (
                f"the config in {folder} names {other.name}, and the run ended with {chosen.name}"
            )
            raise _which(cause, "--weights", chosen)
    if any(session.starts_afresh for session in sessions_since(folder, chosen.name)[1:]):
        raise InputError(
            f"another training began in {folder} after {chosen.name} was saved, and replaced the "
            f"config\n  If the two still belong together, add: --weights {typed(chosen)}"
        )
    return chosen


def _last_saved(folder: Path) -> Path | None:
    try:
        name = (folder / "last_checkpoint").read_text("utf-8-sig", "replace").strip()
    except OSError:
        return None
    return folder / re.split(r"[\\/]", name)[-1] if name else None


def _files(folder: Path, *suffixes: str) -> list[Path]:
    """A pickled config and macOS's hidden companions are not what is sought."""
    files = (one for one in folder.iterdir() if one.suffix.lower() in suffixes and one.is_file())
    return sorted(one for one in files if not one.name.startswith((".", f"{SAVED_CONFIG}.")))


def _listed(files: list[Path]) -> str:
    return ", ".join(one.name for one in files[:6]) + ", ..." * (len(files) > 6)


def _which(cause: str, option: str, example: Path) -> InputError:
    return InputError(f"{cause}\n  Say which you mean, for example: {option} {typed(example)}")
