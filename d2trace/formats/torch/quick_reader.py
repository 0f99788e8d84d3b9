"""Reads the graph in a `.pt2` file straight from its JSON, in order to run it.

torch's reader works out a symbolic tensor for each node, which takes longer than eager needs to
build a small model. Here a symbolic size stays the text that was stored.
"""

import json
import math
import operator
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import torch
from torch import fx, nn

from d2trace.formats.torch.input_check import InputCheck
from d2trace.formats.torch.no_code import checked_program, root_of

_SCHEMA = 8  # within one major version, torch keeps the meaning of every field
_DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    12: torch.bool,
    13: torch.bfloat16,
}
_MEMORY_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format}
_LITERALS: dict[str, Callable[[Any], Any]] = {
    "as_none": lambda _: None,
    "as_int": int,
    "as_float": float,  # infinities are stored as text
    "as_bool": bool,
    "as_string": str,
    "as_scalar_type": _DTYPES.__getitem__,
    "as_memory_format": _MEMORY_FORMATS.__getitem__,
    "as_layout": {7: torch.strided}.__getitem__,
    "as_device": lambda device: torch.device(device["type"], device["index"]),
}
_UNIONS = ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor")
_POSITIONAL, _KEYWORD = 1, 2


class Stored(NamedTuple):
    """What the "load" passes need to know of a tensor."""

    dtype: torch.dtype
    shape: tuple[int | str, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


def read_quickly(path: Path) -> fx.GraphModule:
    """Raises a LookupError on anything that it does not know, and never guesses."""
    with ZipFile(path) as archive:
        program = checked_program(archive)
        if program["schema_version"]["major"] != _SCHEMA:
            raise LookupError("schema version")
        weights = _weights(archive, f"{root_of(archive)}/data/weights")
    stored = program["graph_module"]
    held = {
        spec["buffer"]["arg"]["name"]: spec["buffer"]["buffer_name"]
        for spec in stored["signature"]["input_specs"]
        if "user_input" not in spec
    }
    results = json.loads(stored["module_call_graph"][0]["signature"]["out_spec"])[1]
    if results["type"] != "builtins.dict" or any(one["type"] for one in results["children_spec"]):
        raise LookupError("results that are no flat dictionary")
    reader = _GraphReader(weights)
    outputs = reader.read(stored["graph"], held)
    module = reader.finish(dict(zip(json.loads(results["context"]), outputs, strict=True)))
    if program["guards_code"]:
        raise LookupError("conditions on the inputs")
    shapes = {n.name: n.meta["val"].shape for n in module.graph.find_nodes(op="placeholder")}
    module.register_forward_pre_hook(InputCheck(shapes, program["range_constraints"]))
    return module


def _weights(archive: ZipFile, folder: str) -> dict[str, torch.Tensor]:
    @cache
    def storage(name: str) -> torch.UntypedStorage:
        entry = archive.getinfo(f"{folder}/{name}")
        data = torch.empty(entry.file_size, dtype=torch.uint8, device="cpu")
        with archive.open(entry) as file:
            file.readinto(data.numpy())  # type: ignore[attr-defined]
        return data.untyped_storage()

    weights = {}
    listed = json.loads(archive.read(f"{folder}/model_weights_config.json"))["config"]
    for name, entry in listed.items():
        if entry["use_pickle"]:
            raise LookupError("pickled weights")
        meta = entry["tensor_meta"]
        sizes, strides = ([one["as_int"] for one in meta[key]] for key in ("sizes", "strides"))
        weights[name] = torch.empty(0, dtype=_DTYPES[meta["dtype"]], device="cpu").set_(
            storage(entry["path_name"]), meta["storage_offset"]["as_int"], sizes, strides
        )
    return weights


class _GraphReader:
    def __init__(self, attributes: dict[str, Any]) -> None:
        self.graph, self.attributes = fx.Graph(), attributes
        self.nodes: dict[str, fx.Node] = {}

    def read(self, stored: dict[str, Any], held: dict[str, str]) -> list[Any]:
        """Gives the outputs. `held` has the attribute's name for each input that is a weight."""
        for name in map(_name_of, stored["inputs"]):
            make = self.graph.get_attr if name in held else self.graph.placeholder
            self.nodes[name] = make(held.get(name, name))
        for call in stored["nodes"]:
            self._add(call)
        for name, meta in stored["tensor_values"].items():
            shape = (
                s["as_int"] if "as_int" in s else s["as_expr"]["expr_str"] for s in meta["sizes"]
            )
            self.nodes[name].meta["val"] = Stored(_DTYPES[meta["dtype"]], tuple(shape))
        for name, size in stored["sym_int_values"].items():
            if name in self.nodes and "as_expr" in size:
                self.nodes[name].meta["val"] = size["as_expr"]["expr_str"]
        return [self._value(one) for one in stored["outputs"]]

    def finish(self, result: Any) -> fx.GraphModule:
        self.graph.output(result)
        return fx.GraphModule(self.attributes, self.graph)

    def _add(self, call: dict[str, Any]) -> None:
        given: dict[int, list[Any]] = {_POSITIONAL: [], _KEYWORD: []}
        for one in call["inputs"]:
            given[one["kind"]].append((one["name"], self._value(one["arg"])))
        args = tuple(value for _, value in given[_POSITIONAL])
        alone = len(call["outputs"]) == 1 and call.get("is_hop_single_tensor_return") is not False
        results = call["outputs"][0] if alone else call["outputs"]
        self._call(_operator(call["target"]), args, dict(given[_KEYWORD]), results)

    def _call(self, target: Any, args: Any, kwargs: Any, results: Any) -> None:
        """The node of a result keeps that result's name."""
        if isinstance(results, dict) and "as_tensors" in results:
            results = [{"as_tensor": one} for one in results["as_tensors"]]
        name = None if isinstance(results, list) or "as_none" in results else _name_of(results)
        node = self.graph.create_node("call_function", target, args, kwargs, name or "_unnamed")
        if name:
            self.nodes[name] = node
        for place, one in enumerate(results if isinstance(results, list) else ()):
            self._call(operator.getitem, (node, place), {}, one)

    def _value(self, argument: dict[str, Any]) -> Any:
        ((kind, value),) = argument.items()
        if kind in ("as_tensor", "as_name"):
            return self.nodes[_name_of(argument)]
        if kind in _UNIONS:
            return self._value(value)
        if kind == "as_graph":
            self.attributes[name := f"body_{len(self.attributes)}"] = _body(value["graph"])
            return self.graph.get_attr(name)
        if isinstance(value, list):
            return [self._value({kind.removesuffix("s"): one}) for one in value]
        return _LITERALS[kind](value)


def _body(stored: dict[str, Any]) -> nn.Module:
    reader = _GraphReader({})
    outputs = reader.read(stored, {})
    return reader.finish(outputs[0] if stored["is_single_tensor_return"] else tuple(outputs))


def _name_of(argument: dict[str, Any]) -> str:
    ((kind, value),) = argument.items()
    if kind in _UNIONS:
        return value["as_name"]
    return value if kind == "as_name" else argument["as_tensor"]["name"]


@cache
def _operator(target: str) -> Any:
    package, _, name = target.partition(".")
    return operator.attrgetter(name)({"torch": torch, "_operator": operator, "math": math}[package])
