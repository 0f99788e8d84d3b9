"""Reads a checkpoint file of any usual kind into a state dict."""

import copy
import os
import pickle
import tarfile
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from d2trace.errors import InputError
from d2trace.models.weights import ema, nesting, unpickle
from d2trace.models.weights.downloads import cached_file, local_path
from d2trace.models.weights.saved import whole_model_in
from d2trace.publish import sha256

_WRAPPERS = ("model", "state_dict", "model_state", "model_state_dict", "blobs")
_DISTRIBUTED = "module."  # left by DistributedDataParallel
_ARRAYS = (torch.Tensor, np.ndarray)
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


@dataclass(frozen=True)
class Checkpoint:
    """`caffe2` and `match_names` mark old files whose names detectron2 has to translate.

    `averages` are its EMA weights, and `from_zoo` says that detectron2's authors trained it.
    `is_chosen` says that there is no choice left between plain and averaged weights.
    """

    name: str
    state: "OrderedDict[str, torch.Tensor]"
    sha256: str
    caffe2: bool = False
    match_names: bool = False
    averages: ema.Averages | None = None
    from_zoo: bool = False
    whole: torch.nn.Module | None = None  # in a file of `save_model`
    location: str = ""
    everything: nesting.State = field(default_factory=dict)  # each tensor in the file, by its path
    is_chosen: bool = False

    def fitted(self, wanted: nesting.State) -> "Checkpoint":
        """With the tensors that fit the model, if they are not in a usual place."""
        if self.match_names:
            return self
        prefixes = nesting.fitting_prefixes(self.everything, wanted)
        plain = [one for one in prefixes if not ema.is_named_in(one)]
        if 2 * len(wanted.keys() & self.state.keys()) > len(wanted):
            if len(plain) > 1 and not self.is_chosen:
                raise nesting.which_one(self.location, plain)
            return self
        if len(own := plain or prefixes) > 1:
            raise nesting.which_one(self.location, own)
        if not own:
            return self
        averaged = [one for one in prefixes if one not in own]
        averages = (
            self.averages if self.averages and self.averages.state.keys() & wanted.keys() else None
        )
        if averaged:
            averages = ema.Averages(averaged[0] + "*", nesting.under(averaged[0], self.everything))
        state, is_chosen = nesting.under(own[0], self.everything), self.is_chosen or not plain
        return replace(self, state=state, averages=averages, is_chosen=is_chosen)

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


def located(location: str) -> tuple[str, Path, str]:
    """The location without a place in the file, the file on this machine, and that place."""
    start, colons, place = location.rpartition(nesting.CHOICE)
    if not colons or "/" in place or os.path.exists(location):
        start, place = location, ""
    location, file = start, local_path(start)
    if not file.is_file():
        problem = "is a folder" if file.is_dir() else "does not exist"
        raise InputError(
            f"weights {file} {problem}\n  Pass --weights with a checkpoint file or URL."
        )
    return location, file, place


def read_checkpoint(location: str, trust_code: bool = False) -> Checkpoint:
    """`location` is a file or a URL. After two colons, it may name a place in the file."""
    location, file, place = located(location)
    _refuse_archive(file)
    try:
        content = _read(file, trust_code)
    except InputError:
        raise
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
        return Checkpoint(file.name, OrderedDict(), sha256(file), whole=whole)
    everything = nesting.flattened(content)
    if place and place != nesting.USUAL:
        prefix = f"{place}." if any(key.startswith(f"{place}.") for key in everything) else place
        if not (chosen := nesting.under(prefix, everything)):
            tops = ", ".join([*dict.fromkeys(key.partition(".")[0] for key in everything)][:8])
            raise InputError(f"{location} holds no tensors under {place}\n  It has: {tops}")
        picked = Checkpoint(file.name, chosen, sha256(file), location=location, everything=chosen)
        return replace(picked, is_chosen=True)
    outer = content if isinstance(content, Mapping) else {}
    wrapper = next((key for key in _WRAPPERS if _is_container(outer.get(key))), None)
    entry = ema.entry_name(outer)
    is_chosen = bool(place)
    if entry and not wrapper and not any(isinstance(v, _ARRAYS) for v in outer.values()):
        state, entry = _state_dict(_averages_in(outer[entry]), file), None  # there are no others
        is_chosen = True
    else:
        usual = outer[wrapper] if wrapper else content
        is_deeper = everything and not _tensors(usual) and not isinstance(usual, unpickle.Skipped)
        state = everything if is_deeper else _state_dict(usual, file)
    averages = ema.among(state)
    if entry:
        averages = ema.in_entry(entry, _tensors(_averages_in(outer[entry])), state)
    caffe2 = outer.get("__author__") == "Caffe2" or "conv1_w" in state
    match_names = caffe2 or outer.get("matching_heuristics") is True
    from_zoo = outer.get("__author__") == "Detectron2 Model Zoo"
    facts = caffe2, match_names, averages, from_zoo
    return Checkpoint(file.name, state, sha256(file), *facts, None, location, everything, is_chosen)


def _refuse_archive(file: Path) -> None:
    """torch's own files are zip archives too, with a `data.pkl`."""
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                names = archive.namelist()
            names = [] if any(Path(name).name == "data.pkl" for name in names) else names
        else:
            with tarfile.open(file) as tar:
                names = [member.name for member in tar if member.isfile()]
    except (tarfile.TarError, zipfile.BadZipFile, OSError, EOFError):
        return  # reading it says what is wrong
    if names:
        names.sort(key=lambda name: not name.endswith((".pth", ".pkl", ".pt", ".safetensors")))
        raise InputError(
            f"{file} is an archive, which holds {', '.join(names[:4])}\n"
            "  Unpack it, and pass the checkpoint in it."
        )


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
        if start.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc")):
            raise InputError(
                f"{file} is a compressed archive\n  Unpack it, and pass the checkpoint in it."
            )
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
        return (pickle.load if trust_code else unpickle.load)(stream, encoding="latin1")


def _tensors(content: Any) -> "OrderedDict[str, torch.Tensor]":
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    members = content.items() if isinstance(content, Mapping) else ()
    return nesting.flattened({key: value for key, value in members if isinstance(value, _ARRAYS)})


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
    versions = getattr(content, "_metadata", {}).items()
    tensors._metadata = {nesting.plain(k): v for k, v in versions}  # type: ignore[attr-defined]
    while all(key.startswith(_DISTRIBUTED) for key in tensors):
        tensors = nesting.under(_DISTRIBUTED, tensors)
    return tensors
