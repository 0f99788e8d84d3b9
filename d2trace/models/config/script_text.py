"""Finds in a script's text what changes its results, and what reading its `cfg` would miss."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from d2trace.errors import InputError
from d2trace.models.config.sources import names_in, root_of
from d2trace.models.config.yacs_config import changes_inference

_LOADER = "build_test_loader"
_STOCK_MAPPERS = ("DatasetMapper(cfg, False)", "DatasetMapper(cfg, is_train=False)", "None")
_REPLACING = re.compile(r"(\.train|\.load_state_dict|[cC]heckpointer.*\.load)$")
_AUGMENTS = "AUG.ENABLED"
_MOVE_IT = "Move that line to the top level"


def check_script(file: Path, overridden: set[str], has_predictor: bool) -> None:
    """`has_predictor` says that running it left a DefaultPredictor, whose `aug` can be seen."""
    tree = ast.parse(file.read_bytes())
    problems = [
        *_set_only_as_a_program(tree, overridden | {"MODEL.WEIGHTS"}),
        *_unseen_resizes(tree, has_predictor),
        *_changes_of_the_model(tree),
        *(() if f"TEST.{_AUGMENTS}" in overridden else _augmentations(tree)),
    ]
    for node, problem in problems:
        raise InputError(f"{file}:{getattr(node, 'lineno', 0)} {problem}")


def replaces_its_weights(file: Path) -> bool:
    """Whether the script trains, or loads other weights, after it last sets MODEL.WEIGHTS."""
    named, replaced = [0], [0]
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Call) and _REPLACING.search(ast.unparse(node.func)):
            replaced += [] if "MODEL.WEIGHTS" in ast.unparse(node) else [node.lineno]
        elif isinstance(node, ast.Attribute) and _is_assigned(node) and node.attr == "WEIGHTS":
            named.append(node.lineno)
    return max(replaced) > max(named)


def _set_only_as_a_program(tree: ast.Module, known: set[str]) -> Iterator[tuple[ast.AST, str]]:
    guards = [one for one in tree.body if isinstance(one, ast.If) and _is_guard(one)]
    run = [one for one in tree.body if not isinstance(one, ast.FunctionDef) and one not in guards]
    guarded = [statement for guard in guards for statement in guard.body]
    has_run = _functions_reached(tree, run)
    guarded += [one for one in _functions_reached(tree, guarded) if one not in has_run]
    for node in (node for statement in guarded for node in ast.walk(statement)):
        keys, target = [], ast.unparse(node.func) if isinstance(node, ast.Call) else None
        if _is_assigned(node) and root_of(node) == "cfg":
            keys = [ast.unparse(node).removeprefix("cfg.")]
        elif isinstance(node, ast.Call) and target == "cfg.merge_from_list" and node.args:
            words = getattr(node.args[0], "elts", [])[::2]
            keys = [str(word.value) for word in words if isinstance(word, ast.Constant)]
        elif target in ("cfg.merge_from_file", "cfg.merge_from_other_cfg"):
            yield node, f"adds settings only when it is run as a program\n  {_MOVE_IT}."
        for key in keys:
            if changes_inference(key) and key not in known:
                advice = f"{_MOVE_IT}, or add the override: {key} VALUE"
                yield node, f"sets {key} only when it is run as a program\n  {advice}"


def _is_guard(statement: ast.If) -> bool:
    return "__name__" in names_in(statement.test, ast.Load)


def _functions_reached(tree: ast.Module, start: list[ast.stmt]) -> list[ast.stmt]:
    functions = {one.name: one for one in tree.body if isinstance(one, ast.FunctionDef)}
    reached = list(start)
    for statement in reached:
        reached += map(functions.pop, sorted(names_in(statement, ast.Load) & functions.keys()))
    return reached[len(start) :]


def _unseen_resizes(tree: ast.Module, has_predictor: bool) -> Iterator[tuple[ast.AST, str]]:
    waiting: list[ast.AST] = [tree]
    while waiting:
        node = waiting.pop()
        # Hooks load the test set as for training, to measure the loss on it.
        if isinstance(node, ast.FunctionDef) and node.name in (_LOADER, "build_hooks"):
            continue
        waiting += ast.iter_child_nodes(node)
        if _has_own_mapper(node) or (not has_predictor and _changes_a_predictor(node)):
            advice = f"Do it in the {_LOADER} of a DefaultTrainer, or export the predictor itself."
            yield node, f"prepares test images in its own way, out of d2trace's sight\n  {advice}"


def _has_own_mapper(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    mappers = [*node.args[2:], *(one.value for one in node.keywords if one.arg == "mapper")]
    is_loader = ast.unparse(node.func).endswith("build_detection_test_loader")
    return is_loader and any(not ast.unparse(one).endswith(_STOCK_MAPPERS) for one in mappers)


def _changes_a_predictor(node: ast.AST) -> bool:
    if isinstance(node, ast.ClassDef):
        own = {getattr(one, "name", None) for one in node.body}
        own |= {ast.unparse(one) for one in ast.walk(node) if _is_assigned(one)}
        is_one = any(ast.unparse(base).endswith("DefaultPredictor") for base in node.bases)
        return is_one and bool(own & {"__call__", "self.aug", "self.input_format"})
    is_of_one = _is_assigned(node) and root_of(node) != "self"
    return is_of_one and ast.unparse(node).endswith((".aug", ".input_format"))


def _changes_of_the_model(tree: ast.Module) -> Iterator[tuple[ast.AST, str]]:
    """Those in a class are left out: a trainer's `build_model` is called."""
    outside = (one for one in tree.body if not isinstance(one, ast.ClassDef))
    for node in filter(_is_assigned, (node for one in outside for node in ast.walk(one))):
        *owners, name = ast.unparse(node).split(".")
        if "model" in owners and name != "requires_grad":
            advice = "Set it in `cfg`, or pass the changed model to d2trace.export."
            yield node, f"changes {name} in a model that is built already\n  {advice}"


def _augmentations(node: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    """Those that the config does not switch. A method like `test_with_TTA` counts if called."""
    if isinstance(node, ast.Call) and re.search(r"with_?tta$", ast.unparse(node.func), re.I):
        advice = f"To export one pass, whose AP is usually lower, set: TEST.{_AUGMENTS} False"
        yield node, f"runs test-time augmentation, which cannot be exported\n  {advice}"
    is_switched = isinstance(node, ast.If | ast.IfExp) and _AUGMENTS in ast.unparse(node.test)
    if not (is_switched or str(getattr(node, "name", "")).lower().endswith("tta")):
        for inner in ast.iter_child_nodes(node):
            yield from _augmentations(inner)


def _is_assigned(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
