"""Loads an artifact and runs it."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.errors import InputError, tell
from d2trace.examples import Arrays
from d2trace.manifest import Manifest
from d2trace.publish import whole_artifact
from d2trace.runtime import artifact
from d2trace.runtime.class_choice import Classes, Threshold
from d2trace.runtime.detections import Detections
from d2trace.runtime.images.depth import PixelRange
from d2trace.runtime.images.large_images import check_memory, shrinking_note
from d2trace.runtime.images.reading import MAX_PIXELS, ImageSource, name_of, read_image
from d2trace.runtime.part import PartPredictor
from d2trace.runtime.side_inputs import (
    Inputs,
    check_complete,
    check_lengths,
    checked_inputs,
    checked_proposals,
)
from d2trace.runtime.tiles.tiling import Tile, Tiling
from d2trace.signature import PROPOSALS


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    threads: int | None = None,
    score_threshold: Threshold | None = None,
    classes: Classes | None = None,
    tile: Tile | None = None,
    overlap: float | None = None,
    pixel_range: PixelRange | None = None,
    trust_code: bool = False,
    inputs: Inputs | None = None,
) -> "Predictor | Any":
    """Open the artifact in the folder `path`, after checking that its files are intact.

    `score_threshold` is one number, or a dict with one for some classes. `classes` keeps only
    those. A class is given by its name or its index.
    With `tile`, a height and a width or one number, images are run in tiles that share `overlap`
    (0.25) of their sides. `pixel_range` states the values of black and white in data of more than
    8 bits. TorchScript and aoti artifacts are code, and open only with `trust_code`. For the
    artifact of a part, this is a `PartPredictor`, which takes and gives named arrays.
    `inputs` has further inputs that serve every call, such as a vocabulary.
    """
    manifest = Manifest.read(whole_artifact(Path(path).expanduser().absolute()))
    images: dict[str, Any] = {"tile": tile, "overlap": overlap, "pixel_range": pixel_range}
    is_part = manifest.part is not None and all(one is None for one in images.values())
    return (PartPredictor if is_part else Predictor)(
        path,
        device=device,
        threads=threads,
        score_threshold=score_threshold,
        classes=classes,
        trust_code=trust_code,
        inputs=inputs,
        **images,
    )


class Predictor(artifact.Artifact):
    """A loaded artifact: call it with an image. Threads may share it, and it can be pickled."""

    _notes_shrinking = True  # until it has done so once
    _other: "Predictor | None" = None  # for calls with a threshold of their own

    def _prepare(self) -> None:
        if self.manifest.part is not None:
            raise InputError(
                f"{self._path} holds one part of a model, which takes tensors and not images\n"
                "  Run it with d2trace.load in Python, or export the whole model."
            )
        self.tiling = Tiling.of(self._options["tile"], self._options["overlap"], self.manifest)

    def __call__(
        self,
        image: ImageSource,
        proposals: np.ndarray | None = None,
        *,
        inputs: Inputs | None = None,
        score_threshold: float | None = None,
    ) -> Detections:
        """Detect in one image. A Fast R-CNN model also needs Px4 xyxy `proposals`.

        `inputs` has an array for each further input that the artifact was not loaded with.
        `score_threshold` gives what loading with it would. It cannot be lower than the loaded one,
        and classes that were loaded with a higher one keep theirs.
        """
        self._check_higher(score_threshold)
        if score_threshold is not None and (other := self._at(score_threshold)) is not None:
            return self._choice(other(image, proposals, inputs=inputs))
        extra = self._side_inputs(proposals, inputs)
        pixels = self._read(image)
        if self.tiling:
            found = self.tiling.run(
                partial(self._detect, extra=extra), pixels, self.manifest.batch or 1
            )
        else:
            (found,) = self._detect([pixels], extra)
        return found if score_threshold is None else found[found.scores > score_threshold]

    def batch(
        self, images: Iterable[ImageSource], *, inputs: Inputs | None = None
    ) -> list[Detections]:
        """Detect in each image. An artifact exported with `--batch` runs equal sizes together.

        The same `inputs` serve all of them.
        """
        if isinstance(images, str | os.PathLike):
            raise InputError(f"batch takes a list of images\n  Pass [{os.fspath(images)!r}].")
        if not self.manifest.batch or self.tiling:
            return [self(image, inputs=inputs) for image in images]
        extra = self._side_inputs(None, inputs)
        found: dict[int, Detections] = {}
        waiting: dict[tuple[int, ...], dict[int, np.ndarray]] = {}
        for index, image in enumerate(images):
            pixels = self._read(image)
            group = waiting.setdefault(pixels.shape, {})
            group[index] = pixels
            if len(group) == self.manifest.batch:
                found.update(zip(group, self._detect(list(group.values()), extra)))
                del waiting[pixels.shape]
        for group in waiting.values():
            found.update(zip(group, self._detect(list(group.values()), extra)))
        return [found[index] for index in sorted(found)]

    def read(self, image: ImageSource, max_pixels: int = MAX_PIXELS) -> np.ndarray:
        """The pixels that the model is given for this image. A call takes them as they are."""
        given = self._options["pixel_range"]
        channels, dtype = self.signature.channels, self.signature.image.dtype
        return read_image(image, channels, max_pixels, dtype=dtype, pixel_range=given)

    def _at(self, threshold: float) -> "Predictor | None":
        """What runs at this threshold; None where it is enough to drop the lower scores."""
        stored = self.manifest.thresholds
        if "fixed_score" in stored:
            self._check_fixed(threshold)
            return self
        if "score" not in stored or self.manifest.threshold_only_filters:
            return None
        loaded = self._choice.threshold
        if threshold == (stored["score"] if loaded is None else loaded):
            return self
        other = self._other
        if other is None or other._choice.threshold != threshold:
            other = self._other = None  # only the last one is kept
            other = self._other = self._with(score_threshold=threshold)
        return other

    def _check_higher(self, threshold: float | None) -> None:
        if isinstance(threshold, Mapping):
            raise InputError(
                "a call takes one score threshold\n  Give one for each class to d2trace.load."
            )
        loaded, stored = self._choice.threshold, self.manifest.thresholds
        least = stored.get("score", 0) if loaded is None or "score" not in stored else loaded
        if threshold is not None and not least <= threshold <= 1:
            raise InputError(
                f"the score threshold of one call must be from {least:g} to 1, not {threshold}\n"
                "  For a lower one, load the artifact with it."
            )

    def _read(self, image: ImageSource) -> np.ndarray:
        pixels, name = self.read(image), name_of(image)
        (height, width, _), static = pixels.shape, self.manifest.static
        if self.tiling:
            height, width = min(height, self.tiling.size[0]), min(width, self.tiling.size[1])
        if static and [height, width] != list(static):
            raise InputError(
                f"{name} is {pixels.shape[0]}x{pixels.shape[1]} (height x width), and this "
                f"artifact takes only {static[0]}x{static[1]}\n"
                "  Resize or pad the image, or export without --static."
            )
        check_memory(name, height, width)
        may_tell = self._notes_shrinking and not (self.tiling or self.signature.side_inputs)
        if may_tell and (note := shrinking_note(self.manifest, height, width)):
            self._notes_shrinking = False
            tell(note)
        return pixels

    def _detect(self, images: list[np.ndarray], extra: Arrays) -> list[Detections]:
        """At most a batch of images, all of one size."""
        if self.signature.further:
            check_lengths(self.signature, extra, images[0].shape)
        if self.manifest.batch:
            return self._run_batch(images, extra)
        (pixels,) = images
        return [self._unpad(pixels, self._session({self.signature.image.name: pixels, **extra}))]

    def _side_inputs(self, proposals: np.ndarray | None, inputs: Inputs | None) -> Arrays:
        further = self.inputs | checked_inputs(self.manifest, inputs)
        check_complete(self.signature, further)
        if not self.signature.takes_proposals:
            if proposals is not None:
                raise InputError(f"{self._path} takes no proposals\n  Leave them out.")
            return further
        if proposals is None:
            raise InputError(
                f"{self._path} needs proposals with each image\n"
                "  Call predictor(image, proposals), or use `d2trace predict --proposals FILE`."
            )
        return {PROPOSALS: checked_proposals(proposals), **further}

    def _run_batch(self, images: list[np.ndarray], extra: Arrays) -> list[Detections]:
        filler = images[-1:] * ((self.manifest.batch or 0) - len(images))
        outputs = self._session({self.signature.image.name: np.stack(images + filler), **extra})
        return [
            self._unpad(pixels, {name: value[index, ...] for name, value in outputs.items()})
            for index, pixels in enumerate(images)
        ]

    def _unpad(self, pixels: np.ndarray, outputs: dict[str, np.ndarray]) -> Detections:
        outputs = dict(outputs)
        for spec in self.signature.outputs:
            if spec.kind == "count":
                count = int(outputs.pop(spec.name).item())
                for name in self.signature.names("detection"):
                    outputs[name] = outputs[name][:count]
        size = pixels.shape[0], pixels.shape[1]
        labels, whole = self.manifest.labels, self.signature.names("image")
        return self._choice(Detections(size, outputs, labels, whole))
