"""What the model's code can still get at, from the frames that are running."""

import contextlib
import sys
from collections.abc import Iterator
from types import CellType, FrameType, FunctionType
from typing import Any

import torch

from d2trace import tracing
from d2trace.capture import graph, own_code
from d2trace.capture.own_code.findings import Findings
from d2trace.tracing.torch_private import export_internals

# How the names of the modules start whose frames lie between those of the model.
BETWEEN = tuple(f"{one.__name__}." for one in (torch, graph, own_code, tracing, contextlib))
_ABOVE_THE_MODEL = tuple(f"{one.__name__}." for one in (torch.export, export_internals))


def model_frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From the innermost up to whoever called the model for torch.export."""
    frame = frame or sys._getframe()
    while frame and not (name := str(frame.f_globals.get("__name__"))).startswith(_ABOVE_THE_MODEL):
        if not f"{name}.".startswith(BETWEEN):
            yield frame
        frame = frame.f_back


def roots_of(frame: FrameType) -> list[Any]:
    """Its variables, and a function that leads to the globals that it names."""
    return [*frame.f_locals.values(), _globals_of(frame)]


def cells_of(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def live_roots(findings: Findings) -> list[Any]:
    """Of every frame, but for the variables that a branch is about to give new values."""
    roots: list[Any] = []
    for frame in model_frames():
        (blocks, cells), code = findings.forking.get(frame, (None, {})), frame.f_code
        roots += [cells[name] for name in cells if not blocks.returns or name in code.co_freevars]
        for name, value in frame.f_locals.items():
            is_replaced = blocks is not None and (blocks.returns or name in blocks.results)
            if not name.startswith("_d2trace_") and (not is_replaced or name in code.co_freevars):
                roots.append(value)
        roots.append(_globals_of(frame))
    return roots


def _globals_of(frame: FrameType) -> FunctionType:
    code = frame.f_code
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, frame.f_globals, closure=cells)
