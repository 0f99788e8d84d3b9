"""The user's own images: samples for verification, and a folder for int8 calibration."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.errors import InputError, tell
from d2trace.models.info import InputRule
from d2trace.models.scenes import resized
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.publish import sha256
from d2trace.runtime.bulk.files import find_images
from d2trace.runtime.images.depth import PixelRange, checked_range
from d2trace.runtime.images.reading import read_image
from d2trace.settings import ExportSettings
from d2trace.signature import VOCABULARY, Signature

_MOST_IMAGES = 125
_HELD_OUT_EVERY = 5
_MOST_OF_A_FOLDER = 20


def check_samples(sources: Sequence[Any]) -> None:
    """A mistyped path is found before the model is built, which tells how to read the others."""
    for source in _each(sources, lambda _note: None):
        if isinstance(source, (str, os.PathLike)) and not os.path.isfile(source):
            read_image(source)


def _each(sources: Sequence[Any], say: Callable[[str], None]) -> Iterator[Any]:
    """A folder stands for its images."""
    for source in [sources] if isinstance(sources, (str, os.PathLike, np.ndarray)) else sources:
        if not (isinstance(source, (str, os.PathLike)) and os.path.isdir(source)):
            yield source
            continue
        files = list(find_images([os.fspath(source)]))
        if (count := min(len(files), _MOST_OF_A_FOLDER)) < len(files):
            say(f"of the {len(files)} images in {source}, {count} are checked, evenly spread")
        yield from (files[n * len(files) // count] for n in range(count))


def picture_for(rule: InputRule, source: Any = None, pixel_range: Any = None) -> np.ndarray:
    """`source` with the model's channels, or the demo's picture with its own repeated as needed."""
    if source is None:
        return rule.at_depth(read_image(DEMO_IMAGE)[:, :, np.arange(rule.channels) % 3])
    given = checked_range(pixel_range)
    return read_image(source, rule.channels, dtype=rule.pixel_type, pixel_range=given)


def read_samples(
    sources: Sequence[Any], rule: InputRule, pixel_range: PixelRange | None = None
) -> dict[str, np.ndarray]:
    samples: dict[str, np.ndarray] = {}
    checked_range(pixel_range)
    for number, source in enumerate(_each(sources, tell), 1):
        name = Path(source).name if isinstance(source, (str, os.PathLike)) else None
        name = name.encode(errors="replace").decode() if name else None
        name = name if name and name not in samples else f"sample {number}"
        samples[name] = picture_for(rule, source, pixel_range)
    return samples


def split_calibration(
    rule: InputRule, signature: Signature, settings: ExportSettings
) -> tuple[Callable[[], Iterator[dict[str, np.ndarray]]], dict[str, np.ndarray]]:
    """A source of graph inputs to calibrate on, and the images kept out of it."""
    for spec in signature.further:
        if spec.kind != VOCABULARY:
            raise InputError(
                f"int8 is calibrated on images alone, and this model takes {spec.name!r} with each"
                "\n  Leave out --precision and --calibrate, or use fp16 or bf16."
            )
        if spec.name not in (signature.examples or {}):
            raise InputError(
                f"int8 needs a vocabulary to calibrate with\n  Add: --input {spec.name}=FILE.npy"
            )
        tell(f"int8 is calibrated with the example of {spec.name!r}, and suits those like it")
    paths = list(find_images([folder := os.fspath(settings.calibrate or "")]))
    paths = paths[:: -(-len(paths) // _MOST_IMAGES) or 1]
    paths = list({sha256(Path(path)): path for path in paths}.values())  # a copy is not held out
    if len(paths) < 2:
        raise InputError(
            f"{folder} has {len(paths)} different images, and int8 needs some to calibrate on and "
            "some to check with\n  Give it about 100 images like those you will run on."
        )
    held_out = paths[1::_HELD_OUT_EVERY]

    def inputs() -> Iterator[dict[str, np.ndarray]]:
        for path in paths:
            if path in held_out:
                continue
            image = picture_for(rule, path, settings.pixel_range)
            yield graph_inputs(image, signature, settings)

    return inputs, read_samples(held_out, rule, settings.pixel_range)


def graph_inputs(
    image: np.ndarray, signature: Signature, settings: ExportSettings
) -> dict[str, np.ndarray]:
    image = resized(image, settings.static) if settings.static else image
    stacked = np.stack([image] * settings.batch) if settings.batch else image
    return {signature.image.name: stacked, **signature.side_examples(image)}
