"""Reads a YAML config and its `_BASE_` chain into one dict, running no code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from d2trace.errors import InputError
from d2trace.models.config import arithmetic
from d2trace.models.weights.downloads import local_path
from d2trace.models.zoo import zoo_folder

_ZOO_SCHEME = "zoo://"
_MOST_BYTES, _MOST_VALUES, _DEEPEST = 2_000_000, 200_000, 50
_PYTHON = "tag:yaml.org,2002:python/"


@dataclass(frozen=True)
class NeedsCode:
    """Stands for a value that only Python code could make. It is an error where it is needed."""

    cause: str

    def refusal(self, origin: object) -> InputError:
        return InputError(
            f"{origin} would run Python code ({self.cause})\n"
            "  If you trust the file, add --trust-code."
        )


class _Loader(yaml.SafeLoader):
    """Also reads the few Python tags that ordinary detectron2 configs hold."""


def _python_tag(loader: _Loader, tag: str, node: Any) -> Any:
    line = node.start_mark.line + 1
    if tag == "tuple":
        return tuple(loader.construct_sequence(node, deep=True))
    if tag.startswith("object/new:") and tag.endswith(".CfgNode"):  # from yaml.dump(cfg)
        return loader.construct_mapping(node, deep=True).get("dictitems", {})
    if tag in ("object/apply:eval", "object/apply:builtins.eval"):
        try:
            (text,) = loader.construct_sequence(node)
            return arithmetic.evaluate(str(text))
        except ValueError as error:
            return NeedsCode(f"line {line}: {error}")
    return NeedsCode(f"line {line}: !!python/{tag}")


_Loader.add_multi_constructor(_PYTHON, _python_tag)


def read_yaml(
    file: Path, trust_code: bool = False, without_zoo: bool = False, _chain: tuple[Path, ...] = ()
) -> dict:
    """`without_zoo` gives only what the user's own files say."""
    if without_zoo and file.resolve().is_relative_to(zoo_folder().resolve()):
        return {}
    chain = (*_chain, file.resolve())
    if chain[-1] in _chain:
        circle = " -> ".join(link.name for link in chain)
        raise InputError(f"{chain[0]}: _BASE_ goes in a circle: {circle}\n  Remove one link.")
    settings = _parse(file, trust_code)
    bases = settings.pop("_BASE_", [])
    merged: dict = {}
    for base in bases if isinstance(bases, list) else [bases]:
        if isinstance(base, NeedsCode):
            raise base.refusal(file)
        _merge(merged, read_yaml(_base_file(str(base), file), trust_code, without_zoo, chain))
    _merge(merged, settings)
    return merged


def _parse(file: Path, trust_code: bool) -> dict:
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise InputError(
                f"{file} is over the {_MOST_BYTES / 1e6:g} MB that a config may have\n"
                "  A checkpoint goes after --weights, not --config."
            )
        loader = (yaml.UnsafeLoader if trust_code else _Loader)(file.read_bytes())
        _check_extent(tree := loader.get_single_node(), file)
        settings = tree and loader.construct_document(tree)
    except OSError as error:
        raise InputError(f"cannot read config {file}: {error.strerror}") from error
    except RecursionError as error:
        raise _too_deep(file) from error
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(f"{file} is not valid YAML\n  {where}{error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(
            f"{file} is not a YAML text file in UTF-8\n"
            "  Save it as UTF-8. A checkpoint goes after --weights, not --config."
        ) from error
    if isinstance(settings, NeedsCode):
        raise settings.refusal(file)
    if not isinstance(settings, dict) or not settings:
        raise InputError(
            f"{file} holds no settings\n  A config has sections such as `MODEL:` or `_BASE_:`."
        )
    return settings


def _check_extent(tree: Any, file: Path) -> None:
    """An alias counts each time it is used: a few lines of them can stand for billions."""
    waiting, count = [(tree, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        if depth > _DEEPEST:
            raise _too_deep(file)
        if (count := count + 1) > _MOST_VALUES:
            raise InputError(
                f"{file} holds over {_MOST_VALUES:,} values, with its aliases written out\n"
                "  Check that it is a detectron2 config."
            )
        if isinstance(node, yaml.CollectionNode):
            members = (one if isinstance(one, tuple) else [one] for one in node.value)
            waiting += [(inner, depth + 1) for pair in members for inner in pair]


def _too_deep(file: Path) -> InputError:
    return InputError(
        f"{file} refers to itself, or is nested more than {_DEEPEST} deep\n"
        "  Check its anchors (&name) and aliases (*name)."
    )


def _base_file(base: str, child: Path) -> Path:
    if base.startswith(_ZOO_SCHEME):
        file = zoo_folder() / base.removeprefix(_ZOO_SCHEME)
    elif "://" in base:
        file = local_path(base, way_out=f"download it, and point _BASE_ in {child} at the file")
    else:
        file = child.parent / Path(base.replace("\\", "/")).expanduser()
    if file.is_file():
        return file
    zoo = zoo_folder()
    namesakes = [found for found in zoo.rglob("*.yaml") if found.name == file.name]
    hint = "Put it there, or correct the path."
    if len(namesakes) == 1:
        hint = f"For the zoo's file, write _BASE_: {_ZOO_SCHEME}{namesakes[0].relative_to(zoo)}"
    raise InputError(f"{child}: its _BASE_ file {file} does not exist\n  {hint}")


def _merge(into: dict, settings: dict) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            if not isinstance(into.get(key), dict):
                into[key] = {}
            _merge(into[key], value)
        else:
            into[key] = value
