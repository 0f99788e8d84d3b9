"""A project was trained with the defaults of its own detectron2, even where that is passed over."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.config import defaults
from yacs.config import CfgNode

from d2trace.models.config.definitions import reading
from d2trace.models.config.folders import Folder, fork_of

_IN_USE = Path(defaults.__file__).absolute()


@contextmanager
def defaults_of_forks(folders: Iterable[Folder]) -> Iterator[None]:
    """Inside this, `get_cfg` has their keys and values."""
    stock = defaults._C
    try:
        for folder in folders:
            if (fork := fork_of(folder.path)) is None or _IN_USE.is_relative_to(fork):
                continue
            file = fork / "detectron2" / "config" / "defaults.py"
            with reading(folder, f"{file} holds"):
                space: dict[str, Any] = {"__package__": defaults.__package__}
                exec(compile(file.read_bytes(), file, "exec"), space)
                defaults._C = _laid_over(defaults._C.clone(), space["_C"])
        yield
    finally:
        defaults._C = stock


def _laid_over(cfg: CfgNode, other: CfgNode) -> CfgNode:
    for key, value in other.items():
        is_section = isinstance(value, CfgNode) and isinstance(cfg.get(key), CfgNode)
        cfg[key] = _laid_over(cfg[key], value) if is_section else value
    return cfg
