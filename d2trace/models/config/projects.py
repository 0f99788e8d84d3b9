"""How an imported project makes its config and its model, where it does not as detectron2 does."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.modeling import build_model
from fvcore.common.registry import Registry
from torch import nn
from yacs.config import CfgNode

from d2trace.errors import InputError
from d2trace.models.config.imports import import_user_code


@dataclass(frozen=True)
class Project:
    """The modules that `--import` named. With none, this is stock detectron2."""

    modules: Sequence[ModuleType] = ()

    def default_config(self) -> Any:
        """From its own `get_cfg` or else detectron2's, after each of its `add_*_config`."""
        makers = [maker for module in self.modules for maker in _config_functions(module)]
        makers = list(dict.fromkeys(makers))
        own = [maker for maker in makers if not _required(maker)]
        cfg = own[-1]() if own else get_cfg()
        # Projects build on detectron2's own, whatever order they were named in.
        for add in sorted(makers, key=lambda maker: not _is_stock(maker)):
            if add not in own:
                returned = add(cfg)
                cfg = returned if isinstance(returned, CfgNode) else cfg
        return cfg

    def trainers_with_own(self, method: str) -> list[Any]:
        """The last subclasses of DefaultTrainer: one for each version of `method` but the stock."""
        trainers = [t for t in self._things() if _is_a(t, type) and issubclass(t, DefaultTrainer)]
        bases = {base for trainer in trainers for base in trainer.__mro__[1:]}
        by_method = {inspect.getattr_static(t, method): t for t in trainers if t not in bases}
        by_method.pop(inspect.getattr_static(DefaultTrainer, method), None)
        return list(by_method.values())

    def predictors(self) -> list[Any]:
        return [thing for thing in self._things() if _is_a(thing, DefaultPredictor)]

    def _things(self) -> list[Any]:
        return [thing for module in self.modules for thing in vars(module).values()]

    def build(self, cfg: Any) -> nn.Module:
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


def _config_functions(module: ModuleType) -> list[Callable]:
    def functions_in(home: ModuleType) -> list[Callable]:
        functions = {n: f for n, f in vars(home).items() if inspect.isfunction(f)}
        return [
            function
            for name, function in functions.items()
            if (name == "get_cfg" and not _is_stock(function) and not _required(function))
            or (
                re.fullmatch(r"add_(\w+_)?(configs?|cfg)", name)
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
