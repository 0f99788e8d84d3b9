"""The ways in which an artifact is run for verification."""

import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from d2trace.formats import get_format
from d2trace.machine import within_limit
from d2trace.manifest import Manifest
from d2trace.runtime.artifact import intact_artifact
from d2trace.runtime.part import PartPredictor
from d2trace.runtime.predictor import Predictor


@dataclass(frozen=True)
class Route:
    """`open(score_threshold=...)` gives a predictor: it takes an image, or has `batch`.
    With `every_case`, it is not left out where one route would do."""

    name: str
    open: Callable[..., Any]
    every_case: bool = False

    @cached_property
    def as_saved(self) -> Any:
        return self.open()


def for_trials(kind: type, stock: bool = False) -> Any:
    """A `kind` of predictor that says nothing of large images, which are not the user's. With
    `stock`, it opens a file as its runtime alone would. It hashes a folder once, however often
    it opens it."""
    changes = {"_stock": stock, "_notes_shrinking": False}
    return type(
        kind.__name__, (kind,), {**changes, "_intact": staticmethod(cache(intact_artifact))}
    )


def routes_to(
    folder: Path, manifest: Manifest, device: str = "cpu", trust_code: bool = True
) -> list[Route]:
    """As `d2trace.load` runs the file, and as its runtime alone does if that differs.

    A file that has just been written is trusted. For any other, pass the user's `trust_code`.
    """
    # As many threads as the reference has: a process that was given one core keeps to it.
    torch = sys.modules.get("torch")
    threads = within_limit(torch.get_num_threads()) if torch else None
    options: dict[str, Any] = {"device": device, "threads": threads, "trust_code": trust_code}
    kind = Predictor if manifest.part is None else PartPredictor
    routes = [Route("d2trace.load", partial(for_trials(kind), folder, **options))]
    if get_format(manifest.format).has_own_loader:
        stock = for_trials(kind, stock=True)
        routes.append(Route("the stock runtime", partial(stock, folder, **options)))
    if manifest.precision in ("fp16", "bf16") and get_format(manifest.format).widens_16_bits:
        emulated = partial(_with_rounding(kind), folder, **options | {"device": "cpu"})
        routes.append(Route(f"emulated {manifest.precision} arithmetic", emulated, every_case=True))
    return routes


def _with_rounding(kind: type) -> Any:
    """A `kind` of predictor that opens a copy of the file, with its 16-bit tensors rounded."""

    @cache
    def rounding_copy(path: Path) -> tuple[Path, Manifest]:
        folder, manifest = intact_artifact(path)
        copy = Path(tempfile.mkdtemp(prefix="d2trace-"))
        weakref.finalize(emulating, shutil.rmtree, copy, ignore_errors=True)
        get_format(manifest.format).write_rounding_copy(folder, copy)
        return copy, manifest

    emulating = for_trials(kind)
    emulating._intact = staticmethod(rounding_copy)
    return emulating
