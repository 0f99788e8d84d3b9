"""The graph holds the user's stand-ins, which the reference does not run."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from torch import nn

from d2trace.capture.rewrites.registry import registered_stand_ins, rewrites_applied
from d2trace.manifest import Side
from d2trace.tracing.overrides import has_overrides, overrides_applied
from d2trace.verify.branches.account import Branches


def sides_in_stand_ins(
    branches: Branches, model: nn.Module, run: Callable[[], Iterable[Side]]
) -> set[Side]:
    if not branches or not (registered_stand_ins() or has_overrides()):
        return set()
    with (
        suppress(Exception),  # then its sides count as not reached
        rewrites_applied(model, target_for=lambda *_: None),
        overrides_applied(),
    ):
        return set(run())
    return set()
