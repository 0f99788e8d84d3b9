"""The name of a config's export in the cache: a digest of all that shapes the file."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import detectron2
import torch
from torch.overrides import TorchFunctionMode

import d2trace
from d2trace.capture.threshold.constant import final_holders
from d2trace.formats import get_format
from d2trace.models.build import blank_model
from d2trace.workflows.default_predictor.digest import Digest, source_digest

_THRESHOLD = "SCORE_THRESH_TEST"
_NOT_FOR_INFERENCE = ("SOLVER", "DATALOADER", "OUTPUT_DIR", "SEED", "VIS_PERIOD", "WEIGHTS")
# The tables of `register_rewrite` and `override`, which are empty until their modules are imported.
_STAND_INS = {
    "d2trace.capture.rewrites.registry": "_registered",
    "d2trace.tracing.overrides": "_overrides",
}


@dataclass(frozen=True)
class Key:
    """`threshold` is set where it is no part of the key, and is given when the file is loaded."""

    name: str
    has_own_code: bool
    threshold: float | None


def key_of(cfg: Any, weights_sha256: str, formats: list[str]) -> Key:
    with torch.random.fork_rng(devices=[]), _NoInitialising():
        torch.default_generator.manual_seed(0)
        model = blank_model(cfg)
    holders = final_holders(model)
    threshold = holders[-1].test_score_thresh if holders else None
    for holder in holders:
        holder.test_score_thresh = None
    (digest := Digest()).add(model)
    digest.add_patches()
    for module, table in _STAND_INS.items():
        for entry in getattr(sys.modules.get(module), table, ()):
            digest.add(vars(entry))
    digest.add(_leaves(cfg), weights_sha256, formats)
    digest.add(*(source_digest(Path(one.__path__[0])) for one in (d2trace, detectron2)))
    for name in (
        "torch",
        "torchvision",
        "pillow",
        *(n for f in formats for n in get_format(f).libraries),
    ):
        with suppress(metadata.PackageNotFoundError):
            digest.add(metadata.version(name))
    is_free = not digest.has_own_code and threshold is not None and 0 <= threshold <= 1
    digest.add(None if is_free else threshold)
    return Key(digest.hash.hexdigest()[:32], digest.has_own_code, threshold if is_free else None)


def _leaves(node: Any) -> Any:
    """Whatever the model makes of the others shows in the model itself."""
    if not isinstance(node, dict):
        return repr(node)
    return [
        (k, _leaves(v))
        for k, v in sorted(node.items())
        if k not in (*_NOT_FOR_INFERENCE, _THRESHOLD)
    ]


class _NoInitialising(TorchFunctionMode):
    """Drawing the parameters is most of the time that a build takes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = args[0] if args else (kwargs or {}).get("tensor")
        is_drawn = getattr(func, "__name__", "").endswith(("uniform_", "normal_"))
        if is_drawn and isinstance(tensor, torch.nn.Parameter):
            return tensor
        return func(*args, **(kwargs or {}))
