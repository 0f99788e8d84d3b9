"""Times an artifact beside the eager model that it was made from."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from d2trace.bench import contenders
from d2trace.bench.race import Contender, Result, race
from d2trace.errors import InputError
from d2trace.models.scenes import drawn_scene
from d2trace.runtime.images import ImageSource, read_image
from d2trace.runtime.predictor import Predictor
from d2trace.verify.original import reference_for


def benchmark(
    artifact: str | os.PathLike[str],
    config: Any = None,
    *,
    image: ImageSource | None = None,
    threads: int | None = None,
    rounds: int = 7,
    device: str = "cpu",
    eager: bool = True,
    progress: Callable[[str], None] | None = None,
    **model_options: Any,
) -> dict[str, Result]:
    """Speed, memory and load time by route, eager first. Each runs in a process of its own.

    `config` and `model_options` are as for `verify_artifact`.
    """
    threads = (os.cpu_count() or 1) if threads is None else threads
    if threads < 1 or rounds < 1:
        raise InputError("--threads and --rounds must be 1 or more")
    predictor = Predictor(artifact, device=device)
    manifest, channels = predictor.manifest, predictor.signature.channels
    height, width = manifest.static or (480, 640)
    pixels = (
        drawn_scene(height, width, 0, channels) if image is None else read_image(image, channels)
    )
    del predictor
    say = progress or (lambda _message: None)
    say(f"{pixels.shape[0]}x{pixels.shape[1]}, {threads} threads, image to boxes and masks")
    entries: dict[str, Contender] = {}
    if eager:
        make_reference = partial(reference_for, manifest, config, **model_options)
        make_reference()  # here, bad input gets its own message and exit status
        entries["eager detectron2"] = partial(contenders.eager, make_reference, device=device)
    name = f"{manifest.format}, {manifest.precision}"
    name += f", a batch of {manifest.batch}" if manifest.batch else ""
    entries[name] = partial(contenders.artifact, os.fspath(artifact), device=device)
    return race(entries, pixels, threads, rounds, say)
