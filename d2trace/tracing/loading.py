"""Reads a `.pt2` file in order to run it."""

import threading
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision  # noqa: F401 (registers NMS and ROI operators)
from torch._export.serde.serialize import GraphModuleDeserializer

from d2trace.tracing.fake_kernels import direct_shape_rules
from d2trace.tracing.patcher import Patcher, unpatched

_one_at_a_time = threading.Lock()  # torch's reader keeps its state in a global
_in_use: weakref.WeakValueDictionary[Any, torch.nn.Module] = weakref.WeakValueDictionary()


def load_module(path: Path, checksum: str, tune: Callable[[Any], Any] | None) -> torch.nn.Module:
    """A module whose buffers may be replaced. While one is in use, the file is not read again."""
    if (stored := _in_use.get((checksum, tune))) is None:
        stored = _read(path)
        if tune is not None:
            tune(stored)
        _in_use[checksum, tune] = stored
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


def has_nnpack() -> bool:
    """Whether this build of torch has NNPACK, and this CPU can run it."""
    return torch._nnpack_available() and torch._C._get_nnpack_enabled()


def nnpack_convolution(x: Any, weight: Any, bias: Any) -> Any:
    return torch._nnpack_spatial_convolution(x, weight, bias, [1, 1])
