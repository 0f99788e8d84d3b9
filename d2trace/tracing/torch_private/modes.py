"""Which of torch's tracers is running. Each release tells that in its own way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from d2trace.tracing import torch_private
from d2trace.tracing.torch_private import fx_state


def choose_probe(fx: Any) -> Callable[[], bool]:
    """The best test for a running torch.fx.Tracer that this release of torch has."""
    if hasattr(fx, "is_fx_symbolic_tracing"):
        return fx.is_fx_symbolic_tracing
    if hasattr(fx, "_is_fx_tracing_flag"):
        # Read directly: the function around it logs a warning on some releases.
        return lambda: fx._is_fx_tracing_flag
    return lambda: torch.nn.Module.__call__ is not fx._orig_module_call


def _never() -> bool:
    return False


fx_is_tracing = choose_probe(fx_state)
is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or getattr(
    torch._utils, "is_compiling", _never
)


def has_fake_tensors() -> bool:
    """True under torch.export and make_fx, which run a torch.fx.Tracer of their own."""
    keys = getattr(torch._C, "_TorchDispatchModeKey", None)
    return keys is not None and torch._C._get_dispatch_mode(keys.FAKE) is not None


@contextmanager
def real_tensors() -> Iterator[None]:
    """Within a trace, torch computes as it does outside one."""
    with (
        torch_private.disable_current_modes(),
        torch_private.unset_fake_temporarily(),
        torch_private.DisableTorchFunction(),
    ):
        yield
