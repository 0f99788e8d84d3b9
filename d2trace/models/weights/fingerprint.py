"""Tells whether a model's weights are still those it was built with."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn


def state_digest(model: nn.Module | Mapping[str, Any]) -> str:
    """SHA-256 of the names and values in the state dict, the same on any device and layout."""
    digest = hashlib.sha256()
    state = model.state_dict() if isinstance(model, nn.Module) else model
    for name, value in sorted(state.items()):
        digest.update(f"{name}\0".encode())
        for piece in _pieces(value):
            digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        yield dense.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    elif isinstance(value, tuple | list):  # quantized layers pack their weight and bias
        for item in value:
            yield from _pieces(item)
    else:
        yield repr(value).encode()
