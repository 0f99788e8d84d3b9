"""`model.pt2`: a torch.export program."""

import io
from pathlib import Path
from typing import Any

from d2trace.formats import SaveOptions, Session, check_adjustable, require_extra
from d2trace.formats.torch.session import refuse_int8, session_for
from d2trace.manifest import Manifest

FILES = ("model.pt2",)
PASSES = ("channels_last", "follow_input_device")


def check(precision: str) -> None:
    refuse_int8(precision)


def save(graph: Any, folder: Path, manifest: Manifest, options: SaveOptions) -> None:
    import torch

    from d2trace.formats.torch.cpu import at_load
    from d2trace.torch_export.exporting import exporting
    from d2trace.torch_export.program import to_program

    useful = at_load.useful_passes(graph, manifest.passes)
    manifest.load_passes = [name for name in useful if name not in options.skip_passes]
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
    from d2trace.formats.torch.cpu import at_load
    from d2trace.formats.torch.loading import load_module

    names = tuple(manifest.load_passes) if device == "cpu" else ()
    key = manifest.checksums[FILES[0]], names
    module = load_module(folder / FILES[0], key, lambda graph: at_load.apply(graph, names))
    return session_for(module, device, threads, score_threshold)
