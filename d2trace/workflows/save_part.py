"""Saves one module of a model as a trainable GraphModule, once it is known to match eager."""

import copy
import io
import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from d2trace.errors import InputError, VerificationError, tell
from d2trace.models.copies import cpu_copy
from d2trace.models.further_inputs import refuse_held_inputs
from d2trace.models.handed_over import resolve
from d2trace.models.info import INFO_ATTRIBUTE
from d2trace.models.running import network_input
from d2trace.publish import whole_file
from d2trace.settings import ModelOptions
from d2trace.symbolic.part import TracedPart
from d2trace.symbolic.swap import find_part, trace_part
from d2trace.tracing.state import tensors_in
from d2trace.verify.detector.input_axes import with_input_axes
from d2trace.verify.part.calls import calls_of
from d2trace.verify.samples import picture_for, read_samples

_TOLERANCE = 1e-4  # Of a tensor's largest value. Only a user's stand-in can differ at all.


@dataclass(frozen=True)
class SavedPart:
    """`values` were compared with eager's, on `images`."""

    file: Path
    nodes: int
    values: int
    images: int


def save_part(
    model: Any,
    path: str,
    output: str | os.PathLike[str],
    *,
    config: Any = None,
    sample_images: Sequence[Any] = (),
    pixel_range: tuple[float, float] | None = None,
    progress: Callable[[str], None] | None = None,
    **model_options: Any,
) -> SavedPart:
    """Write `output`/`path`.pt, once the reloaded part has given what eager gives.

    `model` and `config` are as for `export`; `model_options` are the keywords of `build_model`.
    """
    say = progress or (lambda _message: None)
    model, info = resolve(model, config, ModelOptions(**model_options), may_augment=True)
    refuse_held_inputs(info)
    tell(*info.notes)
    model = cpu_copy(model).eval()
    setattr(model, INFO_ATTRIBUTE, with_input_axes(model, info))
    given = read_samples(sample_images, info.rule, pixel_range)
    picture = picture_for(info.rule)
    pictures = [*given.values(), picture, picture.transpose(1, 0, 2)[:-31]]
    eager = find_part(model, path)
    file = Path(output) / f"{path}.pt"
    if os.path.lexists(file):
        raise InputError(f"{file} already exists\n  Remove it, or choose another --output.")

    say(f"tracing {path}")
    part = eager if isinstance(eager, TracedPart) else trace_part(model, path)
    saved = io.BytesIO()
    try:
        torch.save(part, saved)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"{path} holds something that cannot be saved: {error}\n"
            "  Define its classes and functions at the top level of a module."
        ) from error
    reloaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)

    say("comparing the reloaded part with eager")
    with torch.no_grad():
        calls = calls_of(model, path, [[network_input(model, one)] for one in pictures])
        compared = sum(_compare(path, eager, reloaded, call) for image in calls for call in image)
    if not compared:
        raise VerificationError(f"{path} gave only empty results, which prove nothing")
    with whole_file(file) as draft:
        draft.write_bytes(saved.getvalue())
        if os.path.lexists(file):
            raise InputError(f"{file} appeared while tracing, and was left as it is")
    return SavedPart(file, len(part.graph.nodes), compared, len(pictures))


def _compare(path: str, eager: nn.Module, part: nn.Module, call: tuple[Any, Any]) -> int:
    def results(module: nn.Module) -> list[Any]:
        args, kwargs = copy.deepcopy(call)  # Heads write into their arguments.
        return tensors_in(module(*args, **kwargs))

    expected, found = results(eager), results(part)
    if not all(tensor.isfinite().all() for tensor in expected):
        raise VerificationError(f"eager {path} gives NaN or infinity; check the weights")
    try:
        torch.testing.assert_close(len(found), len(expected))
        for ours, theirs in zip(found, expected):
            scale = (
                theirs.abs().max().item() if theirs.is_floating_point() and theirs.numel() else 0
            )
            torch.testing.assert_close(ours, theirs, rtol=0, atol=_TOLERANCE * scale)
    except AssertionError as error:
        raise VerificationError(
            f"the traced {path} differs from eager, so nothing was saved\n{error}"
        ) from error
    return sum(tensor.numel() for tensor in expected)
