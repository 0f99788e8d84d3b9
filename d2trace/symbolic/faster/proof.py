"""Compares a rewritten graph with the part's own forward, on the part's real input.

Each part is compared apart, because a whole step cannot be: a score that moves in its last digit
changes which proposals are sampled. Both run on copies, so that no hook, statistic or random
number of the training run is touched.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from detectron2.layers import NaiveSyncBatchNorm
from detectron2.utils.events import EventStorage
from torch import Tensor, nn

from d2trace.errors import VerificationError, first_line
from d2trace.tracing.nodes import OtherArguments
from d2trace.tracing.precision import full_precision
from d2trace.tracing.state import random_state_kept, tensors_in
from d2trace.tracing.tracer import HOOKS

# Errors are relative to the norm of each tensor. Gradients get more room, as a value that rounds
# to the other side of a ReLU changes them. Past either limit, float64 settles the matter.
_RESULTS, _GRADIENTS, _IN_FLOAT64 = 1e-4, 1e-2, 1e-6
_NEVER_ROUNDING = 1e-2  # of a result


class Unprovable(Exception):
    """The part itself does not run apart from its model."""


class _Outcome(NamedTuple):
    results: dict[str, Tensor]
    gradients: dict[str, Tensor]


def prove(path: str, part: nn.Module, faster: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Raises if `faster(part, ...)` differs. False if this input cannot tell."""
    is_sparse = path.rpartition(".")[2] in ("rpn_head", "head")
    for dtype, limits in (
        (torch.float32, (_RESULTS, _GRADIENTS)),
        (torch.float64, [_IN_FLOAT64] * 2),
    ):
        try:
            expected = _step(part, type(part).forward, (args, kwargs), dtype, is_sparse)
        except Exception as error:  # whatever the user's layers raise
            raise Unprovable(f"a copy of it does not run: {first_line(error)}") from error
        values = [*expected.results.values(), *expected.gradients.values()]
        if not all(one.isfinite().all() for one in values):
            return False
        if not any(one.any() for one in expected.results.values()):
            return False
        try:
            found = _step(part, faster, (args, kwargs), dtype, is_sparse)
        except (OtherArguments, torch.OutOfMemoryError) as error:
            raise Unprovable(first_line(error)) from error
        worst = [_worst(ours, theirs) for ours, theirs in zip(found, expected)]
        beyond = [one for one, limit in zip(worst, limits) if not one[0] <= limit]
        if not beyond:
            return True
        if not worst[0][0] <= _NEVER_ROUNDING:
            break
    raise VerificationError(
        f"the optimized {path} differs from the original: {beyond[0][1]} is off by "
        f"{beyond[0][0]:.2g} of its size\n  Leave it out of paths=[...], or leave out optimize=True"
    )


def _worst(found: dict[str, Tensor], expected: dict[str, Tensor]) -> tuple[float, str]:
    if odd := found.keys() ^ expected.keys():
        return 1.0, min(odd)
    # A gradient that should be zero, such as that of a bias before a batch norm, is all rounding.
    least = 1e-5 * max((float(one.norm()) for one in expected.values()), default=0) + 1e-30
    errors = [(0.0, "")]
    for name, theirs in expected.items():
        if found[name].shape != theirs.shape or not found[name].isfinite().all():
            return 1.0, name
        errors.append((float((found[name] - theirs).norm() / theirs.norm().clamp(min=least)), name))
    return max(errors)


def _step(
    part: nn.Module, forward: Callable[..., Any], call: Any, dtype: torch.dtype, is_sparse: bool
) -> _Outcome:
    device = next(iter([*part.parameters(), *tensors_in(call)])).device
    with (
        torch.enable_grad(),
        # In the place of those of an activation checkpoint, which counts what is saved.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda kept: kept),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        random_state_kept(),
        full_precision(device.type),
        EventStorage(),
    ):
        twin, inputs, memo = _bare_copy(part).to(dtype), {}, {}
        for number, given in enumerate(tensors_in(call)):
            leaf = given.detach().to(dtype if given.is_floating_point() else given.dtype)
            inputs[f"input {number}"] = leaf.requires_grad_(given.requires_grad)
            memo[id(given)] = leaf.clone()
        args, kwargs = copy.deepcopy(call, memo)
        results = [one.to(dtype) for one in tensors_in(forward(twin, *args, **kwargs))]
        if trained := [one for one in results if one.requires_grad]:
            directions = [_direction(one, seed, is_sparse) for seed, one in enumerate(trained)]
            torch.autograd.backward(trained, directions)
    leaves = {**dict(twin.named_parameters()), **inputs}
    return _Outcome(
        {f"{'result' if x.ndim else 'loss'} {i}": _shortened(x) for i, x in enumerate(results)},
        {
            f"the gradient of {name}": _shortened(x.grad)
            for name, x in leaves.items()
            if x.grad is not None
        },
    )


def _shortened(values: Tensor) -> Tensor:
    """Large ones as random sums of 16, which differ as much as they do, in less memory."""
    if values.numel() < 2**18 or values.numel() % 16:
        return values.detach()
    factors = torch.randn(16, generator=torch.Generator().manual_seed(0)).to(values) / 4
    with full_precision(values.device.type):
        return factors @ values.detach().reshape(16, -1)


def _direction(result: Tensor, seed: int, is_sparse: bool) -> Tensor:
    """What stands for the gradient of the later losses. A dense head's is zero at most pixels."""
    generator = torch.Generator(result.device).manual_seed(seed)
    values = result.new_empty(result.shape).uniform_(-0.5, 1, generator=generator)
    if is_sparse and result.ndim == 4:
        values *= torch.empty_like(values[:, :1]).bernoulli_(0.01, generator=generator)
    return values if result.ndim else torch.ones_like(result)


def _bare_copy(part: nn.Module) -> nn.Module:
    """Without what would reach outside it: hooks, wrappers of forward, and other processes."""
    memo: dict[int, Any] = {}
    for module in part.modules():
        for name, value in vars(module).items():
            if name in HOOKS or name in ("_state_dict_hooks", "_load_state_dict_pre_hooks"):
                memo[id(value)] = type(value)()
            elif name in ("forward", "process_group") or isinstance(value, Tensor):
                memo[id(value)] = value.detach().clone() if isinstance(value, Tensor) else value
    for one in part.parameters():
        memo[id(one)] = nn.Parameter(one.detach().clone(), one.requires_grad)
    twin = copy.deepcopy(part, memo)
    for module in twin.modules():
        vars(module).pop("forward", None)
        if isinstance(module, nn.SyncBatchNorm | NaiveSyncBatchNorm):
            module.__class__ = nn.BatchNorm2d  # type: ignore[assignment]
    return twin
