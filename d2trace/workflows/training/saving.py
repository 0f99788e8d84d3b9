"""Saves a model whose layers no longer fit its config."""

import os
from pathlib import Path

import torch
from torch import fx, nn

from d2trace.capture.quantized.observers import freeze_scales
from d2trace.errors import InputError, first_line, tell
from d2trace.models.config.scripts import config_modules
from d2trace.models.copies import cpu_copy, unwrapped
from d2trace.models.weights.checkpoints import read_checkpoint
from d2trace.models.weights.fingerprint import state_digest
from d2trace.models.weights.saved import MARK
from d2trace.publish import check_replaceable, note_written, whole_file
from d2trace.symbolic.modes import ModeDifference
from d2trace.symbolic.part import TracedPart
from d2trace.symbolic.swapped import SwappedPart
from d2trace.symbolic.transformed import Interface, TransformedPart


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Save the whole model, such as a pruned or quantized one, and check that it reads back.

    The file is a pickle. Pass it as `weights`, with the model's config and `trust_code=True`.
    It replaces only a file that it wrote itself.
    """
    import cloudpickle  # it also takes lambdas, and classes defined in a script

    if not isinstance(model, nn.Module):
        raise InputError(f"save_model takes a torch.nn.Module, not a {type(model).__name__}")
    twin = cpu_copy(unwrapped(model)).eval()
    twin.zero_grad()
    tell(*freeze_scales(twin))
    for graph in [one for one in twin.modules() if isinstance(one, fx.GraphModule)]:
        # torch would keep only its code, and trace that again on loading.
        if not isinstance(graph, SwappedPart | TracedPart | TransformedPart):
            TransformedPart.adopt(graph, Interface(nn.Module, ModeDifference(), {}))
    target = Path(path).expanduser()
    check_replaceable(target)
    for module in config_modules():
        cloudpickle.register_pickle_by_value(module)
    try:
        with whole_file(target) as draft:
            with open(draft, "wb") as file:
                torch.save({MARK: True, "model": twin}, file, pickle_module=cloudpickle)
            again = read_checkpoint(str(draft), trust_code=True).whole
            if again is None or state_digest(again) != state_digest(twin):
                raise ValueError("it reads back with other weights")
            note_written(draft)
    except OSError as error:
        raise InputError(
            f"cannot write {target}: {error.strerror or error}\n  Choose another file."
        ) from error
    except Exception as error:  # pickling raises whatever the objects in the model raise
        raise InputError(
            f"the model cannot be saved: {first_line(error.__cause__ or error)}\n"
            "  Set the attribute that holds this to None. Nothing was written."
        ) from error
