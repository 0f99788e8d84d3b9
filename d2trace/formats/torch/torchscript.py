"""`model.ts`: TorchScript, compiled from the graph's code so that no size is traced in."""

import warnings
from pathlib import Path
from typing import Any

from d2trace.formats import SaveOptions, Session, check_adjustable, require_extra
from d2trace.formats.torch.session import refuse_int8, session_for
from d2trace.manifest import Manifest

FILES = ("model.ts",)
PASSES = ("channels_last", "follow_input_device")


def check(precision: str) -> None:
    refuse_int8(precision)


def save(graph: Any, folder: Path, manifest: Manifest, options: SaveOptions) -> None:
    from d2trace.formats.torch.scripting import script_graph

    (folder / FILES[0]).write_bytes(script_graph(graph).save_to_buffer())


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
    import torch
    import torchvision  # noqa: F401 (registers NMS and ROI operators)

    with warnings.catch_warnings(), open(folder / FILES[0], "rb") as file:
        warnings.simplefilter("ignore")
        module = torch.jit.load(file, map_location="cpu")
    # The optimising executor spends seconds compiling anew for each new image size.
    return session_for(
        module, device, threads, score_threshold, lambda: torch.jit.optimized_execution(False)
    )
