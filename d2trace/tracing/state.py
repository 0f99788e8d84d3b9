"""Keep a trace from changing a module, and notice when its forward tried to."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

CONSTANT_PREFIX = "_tensor_constant"  # torch.fx keeps a graph's constants on the root, so named.
_ABSENT = object()


@contextmanager
def modes_restored(root: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in root.modules()]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def random_state_kept() -> Iterator[Callable[[], bool]]:
    """Put back Python's, NumPy's and torch's CPU generator. Yields a test for "was drawn from"."""
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def drawn_from() -> bool:
        return not (
            python == random.getstate()
            and all(map(np.array_equal, numpy, np.random.get_state()))
            and torch.equal(tensors, torch.get_rng_state())
        )

    try:
        yield drawn_from
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)


@contextmanager
def effects_undone(root: nn.Module) -> Iterator[list[str]]:
    """Undo changes to attributes and random state. On exit, the yielded list describes them."""
    saved: list[tuple[str, Any, Any]] = []
    for path, module in root.named_modules():
        prefix = f"{path}." if path else ""
        saved.append((prefix, vars(module), dict(vars(module))))
        for name, value in vars(module).items():
            if isinstance(value, (dict, list)):
                label = prefix if name in ("_buffers", "_parameters") else f"{prefix}{name}."
                saved.append((label, value, value.copy()))
    effects: list[str] = []
    with random_state_kept() as drawn_from:
        try:
            yield effects
        finally:
            for label, now, before in saved:
                effects += [f"sets `{(label + key).rstrip('.')}`" for key in _undo(now, before)]
            if drawn_from():
                effects.append("draws random numbers that do not depend on its input")


def _undo(now: Any, before: Any) -> list[str]:
    if isinstance(now, list):
        same = list(map(id, now)) == list(map(id, before))
        now[:] = before
        return [] if same else [""]
    changed = [
        key
        for key in {**before, **now}
        if now.get(key, _ABSENT) is not before.get(key, _ABSENT)
        and not str(key).startswith(CONSTANT_PREFIX)
    ]
    for key in changed:
        if key in before:
            now[key] = before[key]
        else:
            del now[key]
    return list(map(str, changed))


def tensors_in(value: Any, depth: int = 8) -> list[Tensor]:
    """Those in lists, dicts, `Instances` and the like."""
    if isinstance(value, Tensor):
        return [value]
    if not depth or isinstance(value, (nn.Module, type, ModuleType)):
        return []
    items = value if isinstance(value, (list, tuple, dict)) else getattr(value, "__dict__", ())
    items = items.values() if isinstance(items, dict) else items
    return [tensor for item in items for tensor in tensors_in(item, depth - 1)]
