"""Runs a .py config, be it a LazyConfig or a script that builds a yacs `cfg`.

Statements that would train or write are left out, provided that the config cannot depend on them.
"""

import __future__

import ast
import hashlib
import os
import re
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from functools import reduce
from operator import or_
from pathlib import Path
from types import ModuleType
from typing import Any

from detectron2.config import lazy
from detectron2.engine import TrainerBase
from omegaconf import DictConfig, ListConfig
from yacs.config import CfgNode

from d2trace.errors import InputError
from d2trace.models.config.imports import describe_failure, next_step, put_on_path
from d2trace.models.config.linked_configs import configs_linked
from d2trace.models.config.old_names import old_names_back
from d2trace.models.config.side_effects import Stopped, without_side_effects
from d2trace.models.config.sources import names_in, root_of

_SETTING_CALL = re.compile(r"(merge|register|add|set|setattr|apply|append|extend|update)(_|$)")
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_GUARD = 'if __name__ == "__main__"'
# The scripts that have run, by their modules' names, with the state of each file that they read.
_SOURCES: dict[str, dict[Path, Any]] = {}
_MOVES: dict[str, str] = {}  # the working folder of each that has changed it


def run_config(file: Path) -> tuple[CfgNode | DictConfig, ModuleType]:
    """A script runs again only after a change, since it cannot register a name twice."""
    try:
        text = file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read config {file}: {error.strerror}") from error
    name = f"config_{hashlib.sha256(bytes(file) + text).hexdigest()[:12]}"
    is_current = name in sys.modules and _SOURCES.get(name) == _states(_SOURCES.get(name, ()))
    if is_current and isinstance(known := _config_in(sys.modules[name]), CfgNode):
        if name in _MOVES:
            os.chdir(_MOVES[name])
        return known, sys.modules[name]
    start = os.getcwd()
    module = sys.modules[name] = ModuleType(name)
    # With these, a relative import finds its file as in any LazyConfig.
    module.__file__, module.__package__ = str(file), lazy._random_package_name(str(file))
    try:
        with without_side_effects() as read, ExitStack() as stack:
            stack.enter_context(old_names_back())
            stack.enter_context(configs_linked())
            imports = lazy._patch_import()
            imports.__enter__()
            stack.callback(imports.__exit__, None, None, None)  # v0.6 skips its end on an error
            tree = ast.parse(text, file)
            if "cfg" in names_in(tree, ast.expr_context):  # a script imports its neighbours
                put_on_path(file.parent)
            _run(tree, module)
    except (Exception, SystemExit, Stopped) as error:
        del sys.modules[name]
        if isinstance(error, Stopped):
            raise InputError(
                f"{error}, which reading a config never does, and the config may depend on it\n"
                f"  Move that step under `{_GUARD}`, or pass the config.yaml that training saved."
            ) from None
        raise InputError(
            f"cannot load config {file}\n  {describe_failure(error)}\n  "
            + next_step(error, "Correct that line. Keep only the lines that build the config.")
        ) from error
    if os.getcwd() != start:
        _MOVES[name] = os.getcwd()
    _SOURCES[name] = _states(
        one for one in read if one.suffix.lower() in (".yaml", ".yml", ".json")
    )
    if (config := _config_in(module)) is None:
        raise InputError(
            f"{file} leaves no CfgNode in `cfg`, and defines no `model`\n"
            f"  Assign one at the top level, and not under `{_GUARD}`."
        )
    return config, module


def config_modules() -> list[ModuleType]:
    """The modules of the configs that have run. No other process can import them."""
    return [sys.modules[name] for name in _SOURCES if name in sys.modules]


def _states(files: Iterable[Path]) -> dict[Path, Any]:
    return {one: one.is_file() and (one.stat().st_mtime_ns, one.stat().st_size) for one in files}


def _config_in(module: ModuleType) -> CfgNode | DictConfig | None:
    space = vars(module)
    cfg, model = space.get("cfg"), space.get("model")
    is_lazy = isinstance(model, DictConfig | dict) and not isinstance(model, CfgNode)
    if isinstance(cfg, CfgNode) and not (is_lazy and "_target_" in space["model"]):
        return cfg
    if not is_lazy:
        return cfg if isinstance(cfg, DictConfig) else None
    sections = {
        name: lazy._cast_to_config(value)
        for name, value in space.items()
        if isinstance(value, DictConfig | ListConfig | dict)
        and not (name.startswith("_") or isinstance(value, CfgNode))
    }
    return DictConfig(sections, flags={"allow_objects": True})


def _run(tree: ast.Module, module: ModuleType) -> None:
    space, file = vars(module), str(module.__file__)
    missing: dict[str, Stopped] = {}  # the names that a statement which was left out would bind
    for statement in tree.body:
        needed = set() if isinstance(statement, _DEFINITIONS) else names_in(statement, ast.Load)
        stop = next((missing[name] for name in sorted(needed & missing.keys())), None)
        if stop is None:
            features = (one for one in space.values() if type(one) is type(__future__.annotations))
            flags = reduce(or_, (one.compiler_flag for one in features), 0)
            try:
                exec(compile(ast.Module([statement], []), file, "exec", flags, True), space)
            except Stopped as error:
                stop = error
        if stop is None:
            missing = {name: why for name, why in missing.items() if name not in space}
            continue
        if _cuts_own_code_short(stop) or _may_configure(statement, space, missing):
            raise stop
        for name in names_in(statement, ast.Store):
            space.pop(name, None)
            missing[name] = stop


def _cuts_own_code_short(stop: Stopped) -> bool:
    """The rest of a function or module of the user's could do anything, unlike a trainer's."""
    return any(not isinstance(at.f_locals.get("self"), TrainerBase) for at, _ in stop.frames[1:])


def _may_configure(statement: ast.stmt, space: dict[str, Any], missing: dict[str, Any]) -> bool:
    bound = names_in(statement, ast.Store)
    if "cfg" in bound or any(isinstance(space.get(one), CfgNode | DictConfig) for one in bound):
        return True
    for node in ast.walk(statement):
        if isinstance(node, ast.Call):
            changes = bool(_SETTING_CALL.match(ast.unparse(node.func).rpartition(".")[2]))
        else:
            changes = isinstance(node, ast.Attribute | ast.Subscript)
            changes = changes and not isinstance(getattr(node, "ctx", None), ast.Load)
        if changes and root_of(node) not in missing.keys() | bound:
            return True
    return False
