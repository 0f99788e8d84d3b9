"""`recorded.npz`: eager's results on a few scenes, to check an artifact where only its runtime is.

A scene is stored as a small picture, and enlarged in integer arithmetic, so that every machine
gets the same pixels. This file imports no framework.
"""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.manifest import Manifest
from d2trace.runtime.outputs import PATCHES
from d2trace.signature import at_depth
from d2trace.verify.cases import Jitter
from d2trace.verify.expected import BOX_LIMIT, Expected


class Recalled(Expected):
    """`tied_points` is N x K x any x 2, and `tied_labels` is H x W: the places and the label that
    were as good as the best. Where there is none, they repeat the best."""

    tied_points = tied_labels = np.zeros(0)

    def keypoints_tie(self, row: int, points: np.ndarray) -> np.ndarray:
        distance = np.abs(self.tied_points[row] - points[:, None]).max(2) * self.scale
        return (distance <= BOX_LIMIT).any(1)

    def labels_tie(self, where: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self.tied_labels[where] == labels


@dataclass
class Scene:
    """`results` has eager's under None, and under a jitter those that proved a flip at export."""

    name: str
    picture: np.ndarray
    size: tuple[int, int]
    side_inputs: dict[str, np.ndarray] = field(default_factory=dict)
    threshold: float | None = None
    results: dict[Jitter | None, Recalled] = field(default_factory=dict)
    ranges: Any = None  # of a model that does not take bytes

    @property
    def image(self) -> np.ndarray:
        as_it_is = self.picture.shape[:2] == self.size
        return at_depth(self.picture if as_it_is else self._enlarged(), self.ranges)

    def _enlarged(self) -> np.ndarray:
        """Bilinear, and under noise: flat areas would give many anchors the very same score."""
        pixels = self.picture.astype(np.int32)
        for axis, length in enumerate(self.size):
            span = (pixels.shape[axis] - 1) * 256
            places = np.arange(length, dtype=np.int64) * span // max(length - 1, 1)
            below = places >> 8
            share = (places & 255).astype(np.int32).reshape(-1, *[1] * (2 - axis))
            above = np.minimum(below + 1, pixels.shape[axis] - 1)
            pixels = (
                pixels.take(below, axis) * (256 - share) + pixels.take(above, axis) * share >> 8
            )
        noise = np.arange(pixels.size, dtype=np.uint32).reshape(pixels.shape)
        for _ in range(2):
            noise = (noise ^ noise >> 15) * np.uint32(2654435761)
        return (pixels + (noise >> 28).astype(np.int32) - 8).clip(0, 255).astype(np.uint8)

    def rerun(self, jitter: Jitter | None) -> Expected:
        return self.results.get(jitter, self.results[None])


def to_bytes(scenes: Sequence[Scene], max_loss: float | None) -> bytes:
    arrays: dict[str, Any] = {}

    def kept(values: np.ndarray) -> str:
        arrays[name := str(len(arrays))] = values
        return name

    def of_result(result: Recalled) -> dict[str, Any]:
        facts = {name: getattr(result, name) for name in ("scale", "outlined", "label_count")}
        outputs = {
            name: kept(values)
            for name, values in result.outputs.items()
            if name not in ("masks", PATCHES)
        }
        patches = map(result.mask_patch, range(len(result))) if result.has_masks else ()
        masks = [(top, left, m.shape[1], kept(np.packbits(m, 1))) for top, left, m in patches]
        ties = [kept(result.tied_points), kept(result.tied_labels)]
        return {
            "facts": facts,
            "outputs": outputs,
            "masks": masks if result.has_masks else None,
            "ties": ties,
            "whole": [*result.image_extras],
        }

    index = [
        {
            "name": scene.name,
            "picture": kept(scene.picture),
            "size": scene.size,
            "side_inputs": {name: kept(values) for name, values in scene.side_inputs.items()},
            "threshold": scene.threshold,
            "results": [[jitter, of_result(result)] for jitter, result in scene.results.items()],
        }
        for scene in scenes
    ]
    arrays["index"] = np.frombuffer(
        json.dumps({"scenes": index, "max_loss": max_loss}).encode(), np.uint8
    )
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def read_record(file: Path | io.BytesIO, manifest: Manifest) -> tuple[list[Scene], float | None]:
    """The scenes, and the limit of the loss that they were recorded with."""
    with np.load(file, allow_pickle=False) as arrays:

        def result_of(entry: dict[str, Any], size: tuple[int, int]) -> Recalled:
            outputs = {name: arrays[key] for name, key in entry["outputs"].items()}
            if entry["masks"] is not None:
                patches = (
                    (top, left, np.unpackbits(arrays[key], 1, width).astype(bool))
                    for top, left, width, key in entry["masks"]
                )
                outputs[PATCHES] = np.fromiter(patches, object)
            result = Recalled(size, outputs, manifest.labels, entry["whole"])
            result.tied_points, result.tied_labels = (arrays[key] for key in entry["ties"])
            vars(result).update(entry["facts"])
            return result

        index, scenes = json.loads(arrays["index"].tobytes()), []
        for entry in index["scenes"]:
            size = entry["size"][0], entry["size"][1]
            inputs = {name: arrays[key] for name, key in entry["side_inputs"].items()}
            results = {
                j and (j[0], j[1]): result_of(result, size) for j, result in entry["results"]
            }
            name, picture, threshold = entry["name"], arrays[entry["picture"]], entry["threshold"]
            ranges = manifest.preprocessing.get("ranges")
            scenes.append(Scene(name, picture, size, inputs, threshold, results, ranges))
    return scenes, index["max_loss"]
