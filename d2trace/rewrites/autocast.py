"""Leaves out the blocks that change no result: autocast that is idle on a CPU, and inference mode.

The first would become a graph of its own, and the second hides changes in place.
"""

from typing import Any

import torch

from d2trace.rewrites.registry import original, rewrite

_AUTOCAST = "torch.amp.autocast_mode:autocast."
_INFERENCE = "torch.autograd.grad_mode:inference_mode."


def _is_idle(block: Any) -> bool:
    return block.device != "cpu" or not (block._enabled or torch.is_autocast_enabled("cpu"))


@rewrite(_AUTOCAST + "__enter__")
def enter(self: Any) -> Any:
    self.was_idle = _is_idle(self)
    return self if self.was_idle else original(torch.autocast, "__enter__")(self)


@rewrite(_AUTOCAST + "__exit__")
def leave(self: Any, *error: Any) -> Any:
    return False if self.was_idle else original(torch.autocast, "__exit__")(self, *error)


@rewrite(_INFERENCE + "__enter__")
def enter_inference(self: Any) -> Any:
    return None if self.mode else original(torch.inference_mode, "__enter__")(self)


@rewrite(_INFERENCE + "__exit__")
def leave_inference(self: Any, *error: Any) -> Any:
    return None if self.mode else original(torch.inference_mode, "__exit__")(self, *error)
