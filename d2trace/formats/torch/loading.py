"""Reads a `.pt2` file in order to run it."""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
import torchvision  # noqa: F401 (registers NMS and ROI operators)
from torch._export.serde.serialize import GraphModuleDeserializer

from d2trace.torch_export.fake_kernels import direct_shape_rules
from d2trace.tracing.patcher import Patcher, unpatched

_one_at_a_time = threading.Lock()  # torch's reader keeps its state in a global
_in_use: weakref.WeakValueDictionary[Any, torch.nn.Module] = weakref.WeakValueDictionary()


def load_module(path: Path, key: Hashable, tune: Callable[[Any], None]) -> torch.nn.Module:
    """A module whose buffers may be replaced. While one with this key is in use, it is shared."""
    if (stored := _in_use.get(key)) is None:
        tune(stored := _read(path))
        _in_use[key] = stored
    return _twin(stored)


def load_stock(path: Path, key: Hashable) -> torch.nn.Module:
    """As `load_module`, through torch's own reader alone."""
    if (stored := _in_use.get(key)) is None:
        with _one_at_a_time, warnings.catch_warnings(), open(path, "rb") as file:
            warnings.simplefilter("ignore")
            stored = _in_use[key] = torch.export.load(file).module()
    return _twin(stored)


def _twin(stored: torch.nn.Module) -> torch.nn.Module:
    module = object.__new__(type(stored))
    vars(module).update(vars(stored), _buffers=dict(stored._buffers), _stored=stored)
    return module


def _read(path: Path) -> torch.fx.GraphModule:
    stock, described = unpatched(GraphModuleDeserializer.deserialize_tensor_meta), {}

    # Most of the reader's time goes into a symbolic tensor for each node; few of them differ.
    def describe_once(reader: Any, meta: Any) -> Any:
        key = repr(meta)
        if key not in described:
            described[key] = stock(reader, meta)
        return described[key]

    with _one_at_a_time, Patcher() as patcher, warnings.catch_warnings(), open(path, "rb") as file:
        warnings.simplefilter("ignore")  # about torch's own read-only buffers
        patcher.patch(GraphModuleDeserializer, "deserialize_tensor_meta", describe_once)
        patcher.enter_context(direct_shape_rules())  # torch 2.8 needs them to read sizes too
        return torch.export.load(file).module()
