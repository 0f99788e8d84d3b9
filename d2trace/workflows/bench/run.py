"""Times an artifact beside the eager model that it was made from."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from d2trace.errors import InputError
from d2trace.machine import usable_cores
from d2trace.models.scenes import drawn_scene
from d2trace.models.zoo import require_detectron2
from d2trace.runtime.artifact import Folders, listed_folders
from d2trace.runtime.images.depth import PixelRange, checked_range
from d2trace.runtime.images.reading import ImageSource, read_image
from d2trace.runtime.predictor import Predictor
from d2trace.settings import ModelOptions
from d2trace.signature import Signature, at_depth
from d2trace.workflows.bench import runners
from d2trace.workflows.bench.timing import Contender, Result, race
from d2trace.workflows.original import reference_for


def benchmark(
    artifact: Folders,
    config: Any = None,
    *,
    image: ImageSource | None = None,
    pixel_range: PixelRange | None = None,
    threads: int | None = None,
    rounds: int = 7,
    device: str = "cpu",
    eager: bool = True,
    progress: Callable[[str], None] | None = None,
    **model_options: Any,
) -> dict[str, Result]:
    """Speed, memory and load time by route, eager first. Each runs in a process of its own.

    `artifact` is a folder, or several. `config` and `model_options` are as for `verify_artifact`.
    """
    threads = usable_cores() if threads is None else threads
    if threads < 1 or rounds < 1:
        raise InputError("--threads and --rounds must be 1 or more")
    folders, options = listed_folders(artifact), ModelOptions(**model_options)
    how: dict[str, Any] = {"device": device, "trust_code": options.trust_code}
    manifests = [Predictor(folder, **how).manifest for folder in folders]
    manifest, signature = manifests[0], Signature.of(manifests[0])
    if image is None:
        height, width = next((one.static for one in manifests if one.static), (480, 640))
        scene = drawn_scene(height, width, 0, signature.channels)
        pixels = at_depth(scene, manifest.preprocessing.get("ranges"))
    else:
        given = checked_range(pixel_range)
        pixels = read_image(
            image, signature.channels, dtype=signature.image.dtype, pixel_range=given
        )
    say = progress or (lambda _message: None)
    say(f"{pixels.shape[0]}x{pixels.shape[1]}, {threads} threads, image to boxes and masks")
    entries: dict[str, Contender] = {}
    if eager:
        require_detectron2("\n  To time the artifact alone, add --no-eager.")
        # The model as it was trained, without what `tune` took from it.
        trained = replace(manifest, source={**manifest.source, "shortcuts": None})
        make_reference = partial(reference_for, trained, config, options)
        make_reference()  # here, bad input gets its own message and exit status
        entries["eager detectron2"] = partial(runners.eager, make_reference, device=device)
    for folder, manifest in zip(folders, manifests):
        name = f"{folder}: " * (len(folders) > 1) + f"{manifest.format}, {manifest.precision}"
        name += f", a batch of {manifest.batch}" if manifest.batch else ""
        entries[name] = partial(runners.artifact, folder, **how)
    return race(entries, pixels, threads, rounds, say)
