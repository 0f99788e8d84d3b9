"""Leaves out the autocast blocks that do nothing on a CPU. Each would become a graph of its own."""

from typing import Any

import torch

from d2trace.capture.rewrites.registry import original, rewrite

_AUTOCAST = "torch.amp.autocast_mode:autocast."


def _is_idle(block: Any) -> bool:
    return block.device != "cpu" or not (block._enabled or torch.is_autocast_enabled("cpu"))


@rewrite(_AUTOCAST + "__enter__")
def enter(self: Any) -> Any:
    self.was_idle = _is_idle(self)
    return self if self.was_idle else original(torch.autocast, "__enter__")(self)


@rewrite(_AUTOCAST + "__exit__")
def leave(self: Any, *error: Any) -> Any:
    return False if self.was_idle else original(torch.autocast, "__exit__")(self, *error)
