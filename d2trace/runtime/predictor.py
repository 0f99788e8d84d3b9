"""Loads an artifact and runs it."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.manifest import Manifest
from d2trace.publish import whole_artifact
from d2trace.runtime import artifact
from d2trace.runtime.detections import Detections
from d2trace.runtime.images import ImageSource, read_image
from d2trace.runtime.part import PartPredictor


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    threads: int | None = None,
    score_threshold: float | None = None,
) -> "Predictor | Any":
    """Open the artifact in the folder `path`, after checking that its files are intact.

    For the artifact of a part, this is a `PartPredictor`, which takes and gives named arrays.
    """
    manifest = Manifest.read(whole_artifact(Path(path).expanduser().absolute()))
    kind = Predictor if manifest.part is None else PartPredictor
    return kind(path, device=device, threads=threads, score_threshold=score_threshold)


class Predictor(artifact.Artifact):
    """A loaded artifact: call it with an image. Threads may share it, and it can be pickled."""

    def _check_kind(self) -> None:
        if self.manifest.part is not None:
            raise InputError(
                f"{self._path} holds one part of a model, which takes tensors and not images\n"
                "  Run it with d2trace.load in Python, or export the whole model."
            )

    def __call__(self, image: ImageSource, proposals: np.ndarray | None = None) -> Detections:
        """Detect in one image. A Fast R-CNN model also needs Px4 xyxy `proposals`."""
        extra = self._side_inputs(proposals)
        pixels = self._read(image)
        if self.manifest.batch:
            return self._run_batch([pixels])[0]
        return self._unpad(pixels, self._session({self.signature.image.name: pixels, **extra}))

    def batch(self, images: Iterable[ImageSource]) -> list[Detections]:
        """Detect in each image. An artifact exported with `--batch` runs equal sizes together."""
        if isinstance(images, str | os.PathLike):
            raise InputError(f"batch takes a list of images\n  Pass [{os.fspath(images)!r}].")
        if not self.manifest.batch:
            return [self(image) for image in images]
        found: dict[int, Detections] = {}
        waiting: dict[tuple[int, ...], dict[int, np.ndarray]] = {}
        for index, image in enumerate(images):
            pixels = self._read(image)
            group = waiting.setdefault(pixels.shape, {})
            group[index] = pixels
            if len(group) == self.manifest.batch:
                found.update(zip(group, self._run_batch(list(group.values()))))
                del waiting[pixels.shape]
        for group in waiting.values():
            found.update(zip(group, self._run_batch(list(group.values()))))
        return [found[index] for index in sorted(found)]

    def _read(self, image: ImageSource) -> np.ndarray:
        pixels = read_image(image, self.signature.channels)
        static = self.manifest.static
        if static and list(pixels.shape[:2]) != list(static):
            name = os.fspath(image) if isinstance(image, str | os.PathLike) else "the image"
            raise InputError(
                f"{name} is {pixels.shape[0]}x{pixels.shape[1]} (height x width), and this "
                f"artifact takes only {static[0]}x{static[1]}\n"
                "  Resize or pad the image, or export without --static."
            )
        return pixels

    def _side_inputs(self, proposals: np.ndarray | None) -> dict[str, np.ndarray]:
        if not self.signature.side_inputs:
            if proposals is not None:
                raise InputError(f"{self._path} takes no proposals\n  Leave them out.")
            return {}
        if proposals is None:
            raise InputError(
                f"{self._path} needs proposals with each image\n"
                "  Call predictor(image, proposals), or use `d2trace predict --proposals FILE`."
            )
        advice = "proposals must be Px4 finite numbers: x0, y0, x1, y1 in the image's pixels"
        try:
            boxes = np.array(proposals, np.float32, order="C")
        except (TypeError, ValueError) as error:
            raise InputError(advice) from error
        if boxes.shape == (0,):
            boxes = boxes.reshape(0, 4)
        if boxes.shape[1:] != (4,) or not np.isfinite(boxes).all():
            raise InputError(f"{advice}; these have shape {boxes.shape}")
        if (boxes[:, 2:] < boxes[:, :2]).any():
            raise InputError(f"{advice}\n  One ends before it starts: are they x, y, w, h?")
        return {self.signature.side_inputs[0].name: boxes}

    def _run_batch(self, images: list[np.ndarray]) -> list[Detections]:
        filler = images[-1:] * ((self.manifest.batch or 0) - len(images))
        outputs = self._session({self.signature.image.name: np.stack(images + filler)})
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
        return Detections(size, outputs, self.manifest.labels, self.signature.names("image"))


# Pickles of the first release name this function.
_reopen = partial(artifact._reopen, cls=Predictor)
