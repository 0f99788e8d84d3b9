"""How an imported project makes its config and its model, where it does not as detectron2 does."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor, DefaultTrainer, TrainerBase
from detectron2.modeling import build_model
from fvcore.common.registry import Registry
from torch import nn
from yacs.config import CfgNode

from d2trace.errors import InputError
from d2trace.models.config.definitions import MAKER, definitions_of
from d2trace.models.config.folders import CONFIG_FUNCTION, Folder
from d2trace.models.config.fork_defaults import defaults_of_forks
from d2trace.models.config.imports import import_user_code
from d2trace.models.config.side_effects import without_side_effects
from d2trace.shell import typed

_NOT_REGISTERED = re.compile(r"No object named '(\w+)' found in")


@dataclass(frozen=True)
class Project:
    """The modules and folders that `--import` named. With none, this is stock detectron2.

    `folders` are those whose modules have been found, each with the script that led to them.
    """

    modules: Sequence[Any] = ()
    folders: Sequence[tuple[Folder, Path]] = ()

    def for_config(self, keys: Collection[str], origin: str) -> "Project":
        """With modules in place of each folder. `keys` are those that detectron2 does not have."""
        modules, folders = [], [*self.folders]
        for one in self.modules:
            if not isinstance(one, Folder):
                modules.append(one)
                continue
            config = Path(origin).resolve() if os.path.isfile(origin) else one.path
            left, setup = set(keys), one.setup_for(keys, config)
            if setup is not None:
                modules.append(definitions_of(one, setup, config))
                with defaults_of_forks([one]):
                    defaults = vars(modules[-1])[MAKER]()
                left = {key for key in keys if not _has(defaults, key)}
            modules += [_imported(one, file) for file in one.config_files(left)]
            folders.append((one, setup.file if setup else config))
        return Project(modules, folders)

    def default_config(self) -> Any:
        """From its own `get_cfg` or else detectron2's, after each of its `add_*_config`."""
        makers = [maker for module in self.modules for maker in _config_functions(module)]
        makers = list(dict.fromkeys(makers))
        own = [maker for maker in makers if not _required(maker)]
        with defaults_of_forks(folder for folder, _ in self.folders):
            cfg = own[-1]() if own else get_cfg()
        # Projects build on detectron2's own, whatever order they were named in.
        for add in sorted(makers, key=lambda maker: not _is_stock(maker)):
            if add not in own:
                returned = add(cfg)
                cfg = returned if isinstance(returned, CfgNode) else cfg
        return cfg

    def trainers_with_own(self, method: str) -> list[Any]:
        """The last subclasses of a trainer: one for each version of `method` but the stock."""
        trainers = [t for t in self._things() if _is_a(t, type) and issubclass(t, TrainerBase)]
        trainers = [trainer for trainer in trainers if hasattr(trainer, method)]
        bases = {base for trainer in trainers for base in trainer.__mro__[1:]}
        by_method = {inspect.getattr_static(t, method): t for t in trainers if t not in bases}
        by_method.pop(inspect.getattr_static(DefaultTrainer, method), None)
        return list(by_method.values())

    def reads_as_detectron2(self) -> bool:
        """Whether it has a trainer, and leaves the reading of all images to the stock one."""
        own = (t for t in self._things() if _is_a(t, type) and not _is_stock(t))
        has_trainer = any(issubclass(one, DefaultTrainer) for one in own)
        readers = "build_train_loader", "build_test_loader", "test"
        return has_trainer and not any(map(self.trainers_with_own, readers))

    def predictors(self) -> list[Any]:
        return [thing for thing in self._things() if _is_a(thing, DefaultPredictor)]

    def _things(self) -> list[Any]:
        return [thing for module in self.modules for thing in vars(module).values()]

    def build(self, cfg: Any) -> nn.Module:
        """Looks in the folders for a name that is not registered, or a file that is not found."""
        start, tried = os.getcwd(), set[Any]()
        try:
            while True:
                try:
                    return self._build(cfg.clone())
                except (KeyError, AssertionError, FileNotFoundError) as error:
                    if str(error) in tried or not self._mend(error):
                        raise
                    tried.add(str(error))
        finally:
            os.chdir(start)

    def _mend(self, error: Exception) -> bool:
        wanted = _NOT_REGISTERED.search(str(error))
        for folder, near in self.folders:
            if len(files := folder.registering(wanted[1], near) if wanted else []) > 1:
                options = " or ".join(f"--import {typed(file)}" for file in files)
                raise InputError(
                    f"{wanted and wanted[1]} is registered in several files of {folder.path}\n"
                    f"  Add the one that you trained with: {options}"
                ) from error
            if files:
                return bool(_imported(folder, files[0]))
            words = re.findall(r"[\w.+-]+(?:/[\w.+-]+)*", str(getattr(error, "filename", error)))
            if not wanted and any((folder.path / word).is_file() for word in words):
                os.chdir(folder.path)
                return True
        return False

    def _build(self, cfg: Any) -> nn.Module:
        """By its trainer, `build_model` or registry, which may reuse a name of detectron2's."""
        if len(trainers := self.trainers_with_own("build_model")) > 1:
            raise InputError(
                f"{' and '.join(one.__name__ for one in trainers)} each have their own "
                "build_model\n  Keep the one that you trained with."
            )
        if trainers:
            return trainers[0].build_model(cfg)
        architecture = cfg.MODEL.META_ARCHITECTURE
        spaces = [vars(home) for module in self.modules[::-1] for home in _model_homes(module)]
        for space in spaces:
            own = space.get("build_model")
            if inspect.isfunction(own) and not _is_stock(own) and _required(own) == ["cfg"]:
                return own(cfg)
        for space in spaces:
            registry = space.get("META_ARCH_REGISTRY")
            if isinstance(registry, Registry) and architecture in registry:
                return registry.get(architecture)(cfg).to(cfg.MODEL.DEVICE)
        return build_model(cfg)


def _imported(folder: Folder, file: Path) -> ModuleType:
    if "__main__" not in folder.texts[file] and ".merge_from_file(" in folder.texts[file]:
        raise InputError(
            f"the config needs {file}, which would run as a script when it is imported\n"
            '  Move its steps under `if __name__ == "__main__"`.'
        )
    with without_side_effects(may_add=True, but_in=folder.path):
        return import_user_code(str(file))


def _has(cfg: Any, key: str) -> bool:
    for name in key.split("."):
        if not isinstance(cfg, CfgNode) or name not in cfg:
            return isinstance(cfg, CfgNode) and cfg.is_new_allowed()
        cfg = cfg[name]
    return True


def _config_functions(module: ModuleType) -> list[Callable]:
    if MAKER in vars(module):
        return [vars(module)[MAKER]]

    def functions_in(home: ModuleType) -> list[Callable]:
        functions = {n: f for n, f in vars(home).items() if inspect.isfunction(f)}
        return [
            function
            for name, function in functions.items()
            if (name == "get_cfg" and not _is_stock(function) and not _required(function))
            or (
                CONFIG_FUNCTION.fullmatch(name)
                and not function.__module__.startswith("detectron2.export")
                and len(_required(function)) == 1
            )
        ]

    found = functions_in(module)
    # Many projects keep them in `package.config` and do not re-export them.
    if not found and (config := _submodule(module, "config")):
        return functions_in(config)
    return found


def _model_homes(module: ModuleType) -> list[ModuleType]:
    modeling = sys.modules.get(f"{module.__name__}.modeling")
    # A project with its own `get_cfg` mirrors detectron2's layout, and may import nothing itself.
    if modeling is None and any(not _required(maker) for maker in _config_functions(module)):
        modeling = _submodule(module, "modeling")
    return [module, modeling] if modeling else [module]


def _submodule(package: ModuleType, name: str) -> ModuleType | None:
    dotted = f"{package.__name__}.{name}"
    return import_user_code(dotted) if hasattr(package, "__path__") and find_spec(dotted) else None


def _is_a(thing: Any, kind: type) -> bool:
    return issubclass(type(thing), kind)  # isinstance would load a lazy object


def _is_stock(function: Callable) -> bool:
    return function.__module__.partition(".")[0] == "detectron2"


def _required(function: Callable) -> list[str]:
    parameters = inspect.signature(function).parameters
    return [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
