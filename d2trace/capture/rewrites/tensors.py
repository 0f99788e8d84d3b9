"""Tensors made from lists of sizes."""

from typing import Any

import torch
from torch import Tensor

from d2trace.capture.rewrites.registry import rewrite


@rewrite("torch:Tensor.new_tensor")
def new_tensor(self: Tensor, data: Any, dtype: Any = None, **_placement: Any) -> Tensor:
    # Unlike the method, the function records symbolic sizes.
    return torch.tensor(data, dtype=dtype or self.dtype)
