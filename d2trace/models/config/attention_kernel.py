"""What runs in place of Deformable DETR's CUDA kernel, once `--without` has left that out."""

import re
import sys
import traceback
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

from d2trace.errors import InputError

_PURE_FORM = re.compile(r"\w+_deform\w*_attn_(core_)?pytorch")
_MAPS = ((3, 4), (2, 3))


def pure_form() -> Callable[..., Tensor] | None:
    """Copies of that code keep one beside the call of the kernel, "for debug"."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        for name, own in frame.f_globals.items():
            if callable(own) and _PURE_FORM.fullmatch(name):
                return _checked(own, name)
    return None


@cache
def _checked(own: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    """Training never ran it, and verification would run it on both sides, so only this tests it."""
    random, cells = torch.Generator().manual_seed(0), sum(rows * columns for rows, columns in _MAPS)
    values = torch.randn(1, cells, 2, 4, generator=random)
    places = torch.rand(1, 3, 2, len(_MAPS), 2, 2, generator=random) * 1.4 - 0.2
    weights = torch.rand(places.shape[:-1], generator=random)
    try:
        found = own(values, torch.tensor(_MAPS), places, weights)
        torch.testing.assert_close(found, _by_definition(values[0], places[0], weights[0])[None])
    except Exception as error:
        raise InputError(
            f"--without has left out the attention kernel, and {name} does not compute what "
            "Deformable DETR's does, so it is not known what the model was trained with\n"
            "  In place of ms_deform_attn_forward, call a pure-torch form of your own kernel."
        ) from error
    return own


def _by_definition(values: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Each cell of a map counts by its distance from a place: 1 at its centre, 0 a cell away."""
    total: Any = 0
    cells = iter(values)
    for level, (rows, columns) in enumerate(_MAPS):
        at = places[:, :, level] * torch.tensor([columns, rows]) - 0.5
        for row, column in product(range(rows), range(columns)):
            share = (1 - (at - torch.tensor([column, row])).abs()).clamp(min=0).prod(-1)
            total = total + (share * weights[:, :, level]).sum(-1, keepdim=True) * next(cells)
    return total.flatten(1)
