"""detectron2's setup.py links `configs` into its package, and so do those of some projects.

A checkout that was never installed lacks that link.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from d2trace.models.config.folders import named_folders
from d2trace.tracing.patcher import Patcher, unpatched


@contextmanager
def configs_linked() -> Iterator[None]:
    folders = [folder for folder in named_folders() if _makes_links(folder / "setup.py")]
    with Patcher() as patcher:
        if folders and find_spec("pkg_resources"):
            resources = import_module("pkg_resources")
            locate = partial(_located, unpatched(resources.resource_filename), folders)
            patcher.patch(resources, "resource_filename", locate)
        yield


def _makes_links(setup: Path) -> bool:
    return setup.is_file() and b"symlink(" in setup.read_bytes()


def _located(locate: Callable[..., str], folders: list[Path], package: str, name: str) -> str:
    path = Path(locate(package, name))
    tops = (folder / name for folder in folders if path.resolve().is_relative_to(folder))
    return str(next(filter(Path.exists, (path, *tops)), path))
