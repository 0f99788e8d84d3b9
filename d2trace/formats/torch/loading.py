"""Reads a `.pt2` file in order to run it. This file uses only what torch documents."""

import copy
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import torch
import torchvision  # noqa: F401 (registers NMS and ROI operators)
from torch import fx, nn

from d2trace.errors import tell
from d2trace.formats.torch.quick_reader import read_quickly
from d2trace.passes.runner import Pass

_one_at_a_time = threading.Lock()  # torch's reader keeps its state in a global
_in_use: weakref.WeakValueDictionary[Hashable, nn.Module] = weakref.WeakValueDictionary()


def load_stock(path: Path, identity: str) -> nn.Module:
    """Through torch's own reader alone."""
    return _shared(identity, lambda: _read(path))


def load_tuned(path: Path, identity: str, passes: Sequence[Pass]) -> nn.Module:
    """Read faster, and with the "load" `passes`. Those lean on parts of torch that any release may
    change, so the stock graph stands in for whatever goes wrong."""

    def read_and_tune() -> nn.Module:
        from d2trace.formats.torch.cpu import at_load

        try:
            graph = read_quickly(path)
        except LookupError:
            from d2trace.torch_export.fake_kernels import direct_shape_rules

            with direct_shape_rules():  # torch 2.8 needs them to read sizes
                graph = _read(path)
        at_load.apply(graph, passes)
        return graph

    try:
        return _shared((identity, *(one.name for one in passes)), read_and_tune)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    module = load_stock(path, identity)
    tell(
        f"d2trace's speed-ups do not fit torch {torch.__version__} ({cause}), so the stock graph "
        "runs. It finds the same, more slowly."
    )
    return module


def _read(path: Path) -> fx.GraphModule:
    with _one_at_a_time, warnings.catch_warnings(), open(path, "rb") as file:
        warnings.simplefilter("ignore")  # about torch's own read-only buffers
        return torch.export.load(file).module()


def _shared(key: Hashable, read: Callable[[], nn.Module]) -> nn.Module:
    """A module whose buffers may be replaced. While one with this key is in use, they share their
    code and their weights."""
    if (stored := _in_use.get(key)) is None:
        stored = _in_use[key] = read()
    module = object.__new__(type(stored))
    for name, value in vars(stored).items():
        vars(module)[name] = copy.copy(value) if isinstance(value, dict) else value
    vars(module)["d2trace_stored"] = stored  # keeps it in `_in_use`
    return module
