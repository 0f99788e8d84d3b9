"""Reads a checkpoint file of any usual kind into a state dict."""

import copy
import hashlib
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from d2trace.errors import InputError
from d2trace.models import ema, unpickle
from d2trace.models.downloads import cached_file, local_path
from d2trace.models.saved import whole_model_in

_WRAPPERS = ("model", "state_dict", "model_state", "model_state_dict", "blobs")
_PREFIXES = ("module.", "_orig_mod.")  # left by DistributedDataParallel and torch.compile
_ARRAYS = (torch.Tensor, np.ndarray)
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


@dataclass(frozen=True)
class Checkpoint:
    """`caffe2` and `match_names` mark old files whose names detectron2 has to translate.

    `averages` are its EMA weights, and `from_zoo` says that detectron2's authors trained it.
    """

    name: str
    state: "OrderedDict[str, torch.Tensor]"
    sha256: str
    caffe2: bool = False
    match_names: bool = False
    averages: ema.Averages | None = None
    from_zoo: bool = False
    whole: torch.nn.Module | None = None  # in a file of `save_model`

    def averaged(self) -> "Checkpoint":
        """With the EMA weights in place of the others. What was not averaged stays as it is."""
        if self.averages is None:
            raise InputError(f"{self.name} holds no EMA weights\n  Leave out --ema.")
        if not self.averages.state:
            raise InputError(
                f"{self.name}: '{self.averages.place}' does not hold tensors under the model's "
                "names\n  If it is a pickled object that you trust, add --trust-code. Otherwise "
                "load it with your trainer, and save the model's state dict."
            )
        state = copy.copy(self.state)
        state.update(self.averages.state)
        return replace(self, state=state)


def read_checkpoint(location: str, trust_code: bool = False) -> Checkpoint:
    file = local_path(location)
    if not file.is_file():
        problem = "is a folder" if file.is_dir() else "does not exist"
        raise InputError(
            f"weights {file} {problem}\n  Pass --weights with a checkpoint file or URL."
        )
    try:
        content = _read(file, trust_code)
    except Exception as error:  # a damaged pickle can raise nearly anything
        next_step = "Copy or download it again."
        if cached_file(location) is not None:  # a server may cut a download off without saying so
            file.unlink()
            next_step = "It was dropped from the cache. Try again, or pass --weights FILE."
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{location} is cut off, damaged or not a checkpoint ({reason})\n  {next_step}"
        ) from error

    if (whole := whole_model_in(content)) is not None:
        return Checkpoint(file.name, OrderedDict(), _sha256(file), whole=whole)
    outer = content if isinstance(content, Mapping) else {}
    wrapper = next((key for key in _WRAPPERS if _is_container(outer.get(key))), None)
    entry = ema.entry_name(outer)
    if entry and not wrapper and not any(isinstance(v, _ARRAYS) for v in outer.values()):
        state, entry = _state_dict(_averages_in(outer[entry]), file), None  # there are no others
    else:
        state = _state_dict(outer[wrapper] if wrapper else content, file)
    averages = ema.among(state)
    if entry:
        averages = ema.in_entry(entry, _tensors(_averages_in(outer[entry])), state)
    caffe2 = outer.get("__author__") == "Caffe2" or "conv1_w" in state
    match_names = caffe2 or outer.get("matching_heuristics") is True
    from_zoo = outer.get("__author__") == "Detectron2 Model Zoo"
    return Checkpoint(file.name, state, _sha256(file), caffe2, match_names, averages, from_zoo)


def _averages_in(entry: Any) -> Any:
    """Trainers wrap them once more, to keep the decay and the number of steps with them."""
    inner = entry if isinstance(entry, Mapping) else {}
    keys = (*_WRAPPERS, "module", "state", "shadow", "ema")
    return next((inner[key] for key in keys if _is_container(inner.get(key))), entry)


def _is_container(value: Any) -> bool:
    return isinstance(value, Mapping | unpickle.Skipped | torch.nn.Module)


def _read(file: Path, trust_code: bool) -> Any:
    """The kind is told from the content, since files get renamed."""
    with file.open("rb") as stream:
        start = stream.read(32)
        stream.seek(0)
        if start[8:9] == b"{" and start[4:8] == bytes(4):
            from safetensors.torch import load_file

            return load_file(str(file))
        if start.startswith(b"PK") or _TORCH_MAGIC in start:
            if trust_code:
                return torch.load(stream, "cpu", weights_only=False)
            return unpickle.load_torch(stream)
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
        return (pickle.load if trust_code else unpickle.load)(stream, encoding="latin1")


def _tensors(content: Any) -> "OrderedDict[str, torch.Tensor]":
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    tensors = OrderedDict()
    for key, value in content.items() if isinstance(content, Mapping) else ():
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("=")))
        if isinstance(value, torch.Tensor):
            tensors[str(key)] = value
    return tensors


def _state_dict(content: Any, file: Path) -> "OrderedDict[str, torch.Tensor]":
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    values = content.values() if isinstance(content, Mapping) else [content]
    tensors = _tensors(content)
    skipped = next((value for value in values if isinstance(value, unpickle.Skipped)), None)
    if skipped is not None and not tensors:
        raise InputError(
            f"reading {file} would run Python code ({skipped.origin})\n"
            "  If you trust the file, add --trust-code."
        )
    if not tensors:
        raise InputError(
            f"{file} holds no model weights\n  Expected a state dict, bare or as 'model'."
        )
    # Layers read their version from this, to convert old layouts.
    versions = dict(getattr(content, "_metadata", {}))
    while prefix := next((p for p in _PREFIXES if all(k.startswith(p) for k in tensors)), None):
        tensors = OrderedDict((key.removeprefix(prefix), value) for key, value in tensors.items())
        versions = {f"{key}.".removeprefix(prefix)[:-1]: value for key, value in versions.items()}
    tensors._metadata = versions  # type: ignore[attr-defined]
    return tensors


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
