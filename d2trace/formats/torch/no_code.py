"""Holds a `.pt2` file to what is data.

torch's reader unpickles parts of the archive, loads libraries from it, evaluates its sizes and
guards, and writes its names into Python source. So every text in the program must have a form that
is known to do none of that, and torch is given a new archive with only what was checked.
"""

import io
import json
import operator
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch


class MayBeCode(LookupError):
    """Says what the file has that is not known to be data."""


_PROGRAM = "models/model.json"
_RAW = re.compile(
    r"archive_format|archive_version|byteorder|\.data/(version|serialization_id)"
    r"|data/(weights/weight|constants/tensor)_\d+"
)
_TENSOR_LISTS = re.compile(r"data/(weights|constants)/model_\1_config\.json")
_PICKLES = re.compile(r"data/(sample_inputs|weights|constants)/model\.pt")

_FUNCTIONS = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|[lr]shift"
    r"|eq|ne|[lg][te]|and_|or_|xor|not_)"
    r"|math\.(ceil|floor|trunc)"
    r"|torch\._?sym_(int|float|ite|max|min|not|sqrt|sum)"
    r"|torch\.ops\.higher_order\.(cond|while_loop|wrap_with_autocast|wrap_with_set_grad_enabled)"
)
_OPERATORS = re.compile(
    r"torch\.ops\.(aten|prims|torchvision|detectron2|quantized_decomposed)"
    r"\.(?!(save|from_file|_print|warn)\.)\w+\.\w+"  # those four reach outside their tensors
)
_NUMBER = r"\d+(\.\d*)?(e[-+]?\d+)?"
# The pieces of a size, as sympy writes one. Each name must end there, so that none hides another.
_SIZE = re.compile(
    rf"Symbol\('\w+'|Float\('-?{_NUMBER}'|\d+\b|[-(), ]|\b[a-z_]+=(?=True|False|\d)|\b("
    "Integer|Rational|Add|Mul|Pow|Mod|Max|Min|Abs|floor|ceiling|True|False|true|false|oo|int_oo"
    "|And|Or|Not|Equality|Unequality|(Strict)?(Greater|Less)Than|Piecewise|ExprCondPair|Where"
    "|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|PythonMod|ModularIndexing|[LR]Shift|Identity"
    "|(Floor|Ceil|Trunc|Round)ToInt|(Trunc)?ToFloat|RoundDecimal|PowByNatural|FloatPow"
    r"|IsNonOverlappingAndDenseIndicator|OpaqueUnaryFn_[a-z2]+|BitwiseFn_bitwise_(and|or|xor))\b"
)
# The pieces of a condition on the inputs' sizes, in Python.
_GUARD = re.compile(
    r"\bL(\[('\w+'|\d+)\])+(\.(size|stride|storage_offset)\(\))?"
    rf"|{_NUMBER}\b|[-+*/%<>=!&|(),\[\] ]|\b(and|or|not|if|else|True|False|max|min|abs|round"
    r"|math\.(ceil|floor|trunc)|torch\._?sym_(int|float|max|min|not|sqrt))\b"
)


def checked_program(archive: ZipFile) -> dict[str, Any]:
    _check(program := json.loads(archive.read(f"{root_of(archive)}/{_PROGRAM}")), "")
    return program


def checked_copy(path: Path) -> io.BytesIO:
    """The archive for torch's own reader, without the members that a graph has no need of."""
    with ZipFile(path) as archive, ZipFile(copy := io.BytesIO(), "w") as new:
        root = root_of(archive)
        new.writestr(f"archive/{_PROGRAM}", json.dumps(checked_program(archive)))
        for member in dict.fromkeys(archive.namelist()):
            name = member.removeprefix(f"{root}/")
            if _RAW.fullmatch(name):
                new.writestr(f"archive/{name}", archive.read(member))
            elif _TENSOR_LISTS.fullmatch(name):
                new.writestr(f"archive/{name}", _tensor_list(archive.read(member)))
            elif _PICKLES.fullmatch(name):
                new.writestr(f"archive/{name}", _plain_tensors(archive.read(member), name))
    copy.seek(0)
    return copy


def root_of(archive: ZipFile) -> str:
    return archive.namelist()[0].partition("/")[0]


def _tensor_list(content: bytes) -> str:
    listed = json.loads(content)["config"]
    for name, entry in listed.items():
        if entry["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", entry["path_name"]):
            raise MayBeCode(f"a pickle for {name!r}")
    return json.dumps({"config": listed})


def _plain_tensors(content: bytes, name: str) -> bytes:
    """The example inputs, or the weights as torch 2.8 stores them."""
    try:
        stored = torch.load(io.BytesIO(content), weights_only=True)
        if isinstance(stored, dict):
            plain: Any = {str(key): torch.Tensor.detach(value) for key, value in stored.items()}
        else:
            plain = tuple(map(torch.Tensor.detach, stored[0])), {}
    except Exception as error:
        raise MayBeCode(f"more than tensors in {name}") from error
    torch.save(plain, copy := io.BytesIO())
    return copy.getvalue()


def _check(value: Any, key: str) -> None:
    """Each text in the program is a plain name, unless its `key` has a rule."""
    if isinstance(value, dict):
        if "metadata" in value:  # notes on where a node came from, which running does not need
            value["metadata"] = {}
        for name, member in value.items():
            if not _is_name(name):
                raise MayBeCode(f"the name {name[:60]!r}")
            _check(member, name)
    elif isinstance(value, list):
        for member in value:
            _check(member, key)
    elif isinstance(value, str) and not _RULES.get(key, _is_name)(value):
        raise MayBeCode(f"{value[:60]!r} as its {key}")


def _is_name(text: str) -> bool:
    return text.isidentifier() or not text


def _is_attribute(path: str) -> bool:
    """Of the module, for a weight. fx puts a name that is no identifier between double quotes."""
    is_quotable = path.isprintable() and not {'"', "\\"} & set(path)
    return is_quotable and not any(hasattr(torch.fx.GraphModule, one) for one in path.split("."))


def _is_operator(target: str) -> bool:
    if not _OPERATORS.fullmatch(target):
        return bool(_FUNCTIONS.fullmatch(target))
    try:
        return (
            type(operator.attrgetter(target.removeprefix("torch."))(torch)).__name__ == "OpOverload"
        )
    except AttributeError:  # its library is not imported, which the reader reports
        return True


def _is_plain_tree(tree: dict[str, Any], is_key: Callable[[str], bool]) -> bool:
    """torch imports the modules that other kinds of container, and of key, name."""
    if tree["type"] == "builtins.dict":
        keys = json.loads(tree["context"])
        fits = isinstance(keys, list) and all(isinstance(key, str) and is_key(key) for key in keys)
    else:
        fits = tree["context"] in (None, "null") and tree["type"] in (
            None,
            "builtins.tuple",
            "builtins.list",
        )
    return fits and all(_is_plain_tree(child, is_key) for child in tree["children_spec"])


_RULES: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("target", "as_operator"), cache(_is_operator)),
    **dict.fromkeys(("buffer_name", "parameter_name", "tensor_constant_name"), _is_attribute),
    **dict.fromkeys(("as_string", "as_strings"), lambda _: True),  # fx writes these with repr
    **dict.fromkeys(("as_float", "as_floats", "torch_version"), re.compile(r"[\w.+-]+").fullmatch),
    "expr_str": lambda text: not _SIZE.sub("", text),
    "guards_code": lambda text: not _GUARD.sub("", text),
    "in_spec": lambda text: _is_plain_tree(json.loads(text)[1], _is_name),
    "out_spec": lambda text: _is_plain_tree(json.loads(text)[1], lambda _: True),
}
