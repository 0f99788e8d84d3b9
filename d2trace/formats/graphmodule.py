"""`model.pt2`: a torch.export program."""

import io
from pathlib import Path
from typing import Any

from d2trace.formats import SaveOptions, Session, check_adjustable, require_extra
from d2trace.formats.torch_session import refuse_int8, session_for
from d2trace.manifest import Manifest

FILES = ("model.pt2",)
PASSES = ("channels_last", "follow_input_device")


def check(precision: str) -> None:
    refuse_int8(precision)


def save(graph: Any, folder: Path, manifest: Manifest, options: SaveOptions) -> None:
    import torch

    from d2trace.passes import winograd
    from d2trace.tracing.exporting import exporting
    from d2trace.tracing.program import to_program

    if "winograd" not in options.skip_passes and winograd.plans(graph, manifest.format):
        manifest.load_passes.append("winograd")
    # Through memory, so that a full disk is an ordinary OSError.
    with exporting():
        torch.export.save(to_program(graph), archive := io.BytesIO())
    (folder / FILES[0]).write_bytes(archive.getbuffer())


def open_session(
    folder: Path,
    manifest: Manifest,
    *,
    device: str,
    threads: int | None,
    score_threshold: float | None,
) -> Session:
    require_extra("torch", "torch", "torchvision")
    check_adjustable(manifest, score_threshold)
    from d2trace.passes import winograd_torch
    from d2trace.tracing.loading import load_module

    tune = winograd_torch.apply if device == "cpu" and "winograd" in manifest.load_passes else None
    module = load_module(folder / FILES[0], manifest.checksums[FILES[0]], tune)
    return session_for(module, device, threads, score_threshold)
