"""`d2trace trace --part PATH`: save one module as a trainable GraphModule."""

import copy
import io
import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from d2trace.errors import InputError, VerificationError

if TYPE_CHECKING:
    from torch import nn

_TOLERANCE = 1e-4  # Of a tensor's largest value. Only a user's stand-in can differ at all.


def save_part(model: "nn.Module", path: str, output: Path) -> int:
    """Write `output`/`path`.pt, once the reloaded part has given what eager gives."""
    import torch

    from d2trace.analysis.samples import eager_copy
    from d2trace.symbolic.swap import find_part, trace_part

    model = eager_copy(model)
    eager = find_part(model, path)
    file = Path(output) / f"{path}.pt"
    if os.path.lexists(file):
        raise InputError(f"{file} already exists\n  Remove it, or choose another --output.")

    print(f"tracing {path}", file=sys.stderr)
    part = trace_part(model, path)
    saved = io.BytesIO()
    try:
        torch.save(part, saved)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"{path} holds something that cannot be saved: {error}\n"
            "  Define its classes and functions at the top level of a module."
        ) from error
    reloaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)

    print("comparing the reloaded part with eager", file=sys.stderr)
    with torch.no_grad():
        calls = _calls(model, eager, path)
        compared = sum(_compare(path, eager, reloaded, call) for call in calls)
    if not compared:
        raise VerificationError(f"{path} gave only empty results, which prove nothing")
    _write_new(file, saved.getvalue())
    print(
        f"{file}: {len(part.graph.nodes)} nodes, {file.stat().st_size / 1e6:.1f} MB\n"
        f"Verified in evaluation mode: {compared:,} values match eager, at two image sizes.\n"
        f"Load it with: torch.load({str(file)!r}, weights_only=False)"
    )
    return 0


def _calls(model: "nn.Module", part: "nn.Module", path: str) -> list[tuple[Any, Any]]:
    """The arguments that `part` gets when the model runs on two pictures."""
    from d2trace.analysis import samples
    from d2trace.runtime.images import read_image

    for module in model.modules():
        if "test_score_thresh" in vars(module):
            module.test_score_thresh = 0.0  # So that mask and keypoint heads get some boxes.
    calls: list[tuple[Any, Any]] = []
    picture = read_image(samples.DEMO_PICTURE)
    with part.register_forward_pre_hook(
        lambda _, *call: calls.append(copy.deepcopy(call)), with_kwargs=True
    ):
        for pixels in (picture, picture.transpose(1, 0, 2)[:-31]):
            samples.run_network(model, samples.network_input(model, pixels))
    if not calls:
        raise InputError(
            f"the model never calls {path} as a module during inference, so it cannot be checked\n"
            "  Name the module that holds it, or one inside it."
        )
    return calls


def _compare(path: str, eager: "nn.Module", part: "nn.Module", call: tuple[Any, Any]) -> int:
    import torch

    from d2trace.analysis.samples import tensors_in

    def results(module: "nn.Module") -> list[Any]:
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


def _write_new(file: Path, content: bytes) -> None:
    """The file appears whole or not at all."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".d2trace-") as folder:
        draft = Path(folder) / file.name
        draft.write_bytes(content)
        if os.path.lexists(file):
            raise InputError(f"{file} appeared while tracing, and was left as it is")
        draft.rename(file)
