"""Reads a `.pt2` file in order to run it. This file uses only what torch documents."""

import copy
import json
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
import torchvision  # noqa: F401 (registers NMS and ROI operators)
from torch import fx, nn

from d2trace.errors import InputError, first_line, tell
from d2trace.formats.base import LoadOptions
from d2trace.formats.passes.runner import Pass
from d2trace.formats.torch.host_checks import check_on_host
from d2trace.formats.torch.no_code import MayBeCode, checked_copy, root_of
from d2trace.formats.torch.quick_reader import read_quickly

STAGES = "stages.json"  # in the archive, as `capture.module.boundaries` describes them
_one_at_a_time = threading.Lock()  # torch's reader keeps its state in a global
_in_use: weakref.WeakValueDictionary[Hashable, nn.Module] = weakref.WeakValueDictionary()


def load_stock(path: Path, options: LoadOptions) -> nn.Module:
    """Through torch's own reader alone."""
    key = options.identity, options.trust_code
    return _shared(key, lambda: _for_device(_read(path, options.trust_code), options))


def load_tuned(path: Path, options: LoadOptions, passes: Sequence[Pass]) -> nn.Module:
    """Read faster, and with the "load" `passes`. Those lean on parts of torch that any release may
    change, so the stock graph stands in for whatever goes wrong."""

    def read_and_tune() -> nn.Module:
        from d2trace.formats.torch.cpu import at_load

        at_load.apply(graph := read_plain(path, options.trust_code), passes)
        return _for_device(graph, options)

    try:
        names = tuple(one.name for one in passes)
        return _shared((options.identity, options.trust_code, names), read_and_tune)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
    module = load_stock(path, options)
    tell(
        f"d2trace's speed-ups do not fit torch {torch.__version__} ({cause}), so the stock graph "
        "runs. It finds the same, more slowly."
    )
    return module


def read_plain(path: Path, trust_code: bool) -> fx.GraphModule:
    """The graph as the passes left it."""
    from d2trace.formats.torch import for_compilers

    try:
        graph = read_quickly(path)
    except LookupError:
        from d2trace.capture.graph.shape_rules import direct_shape_rules

        with direct_shape_rules():  # torch 2.8 needs them to read sizes
            graph = _read(path, trust_code)
    for_compilers.remove(graph)
    return graph


def read_stages(path: Path) -> list[dict[str, Any]] | None:
    """None for a file of a release that stored none."""
    with ZipFile(path) as archive:
        name = f"{root_of(archive)}/extra/{STAGES}"
        return json.loads(archive.read(name)) if name in archive.namelist() else None


def _read(path: Path, trust_code: bool) -> fx.GraphModule:
    try:
        file = open(path, "rb") if trust_code else checked_copy(path)  # noqa: SIM115
    except MayBeCode as error:
        raise InputError(
            f"{path} has {error}, which torch may run as code\n"
            "  If you trust its maker, add --trust-code (in Python, trust_code=True)."
        ) from error
    except (BadZipFile, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is no exported program ({error})\n  Export again.") from error
    with _one_at_a_time, warnings.catch_warnings(), file:
        warnings.simplefilter("ignore")  # about torch's own read-only buffers
        return torch.export.load(file).module()


def _for_device(module: nn.Module, options: LoadOptions) -> nn.Module:
    if options.device != "cpu":
        check_on_host(module)
    return module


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
