"""What a graph takes and gives, as data. Imports no framework."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from d2trace.manifest import Manifest, TensorSpec

IMAGE, PROPOSALS, COUNT = "image", "proposals", "num_detections"
CLASS_SCORES = "class_scores"  # N x K. It is handled as any field that a model sets itself.
THRESHOLD_NAME = "score_threshold"  # of the constant in every model file
# A part that loops over images is captured as one step, with these further inputs.
POSITION, GATHERED = "loop_position", "loop_gathered_"
WHOLE_AXIS = "whole_axis_"  # names the nodes that give the axes of a part's inputs their symbols
# The outputs that d2trace knows the meaning of, in the order a graph gives them: per, kind.
KNOWN_OUTPUTS = {
    "boxes": ("detection", "box"),
    "scores": ("detection", "score"),
    "classes": ("detection", "class"),
    "mask_probs": ("detection", "mask"),
    "masks": ("detection", "mask"),
    "small_masks": ("detection", "mask"),
    "keypoints": ("detection", "keypoints"),
    "features": ("detection", "plain"),
    COUNT: ("image", "count"),
    "mask_steps": ("image", "mask"),
    "semantic": ("image", "label map"),
    "panoptic": ("image", "label map"),
    "segments": ("segment", "plain"),
}


def drawn_proposals(image: np.ndarray, count: int = 50) -> np.ndarray:
    corners = np.sort(np.random.default_rng(0).random((count, 2, 2)), 1) * image.shape[1::-1]
    return corners.reshape(count, 4).astype(np.float32)


def at_depth(picture: np.ndarray, ranges: Any) -> np.ndarray:
    """A made-up picture of bytes, for a model whose channels have these dark and bright values."""
    if not ranges or picture.dtype != np.uint8:
        return picture
    low, high = np.array(ranges, np.float64).T
    return (low + picture * ((high - low) / 255)).astype(np.float32)


# By the kind of an input: what makes an example of it, to go with one image.
_EXAMPLES: dict[str, Callable[[np.ndarray], np.ndarray]] = {"box": drawn_proposals}


@dataclass(frozen=True)
class Signature:
    """Inputs and outputs, each with its name, type, axes, kind and what a row stands for."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...] = ()

    @classmethod
    def of(cls, manifest: Manifest) -> "Signature":
        """The first release recorded no kinds, and its names tell them."""
        kinds = {name: kind for name, (_, kind) in KNOWN_OUTPUTS.items()}
        kinds |= {IMAGE: "image", PROPOSALS: "box"}

        def with_kinds(specs: list[TensorSpec]) -> tuple[TensorSpec, ...]:
            return tuple(replace(spec, kind=kinds.get(spec.name, spec.kind)) for spec in specs)

        return cls(with_kinds(manifest.inputs), with_kinds(manifest.outputs))

    @property
    def image(self) -> TensorSpec:
        return self.inputs[0]

    @property
    def channels(self) -> int:
        return int(self.image.shape[-1])

    @property
    def side_inputs(self) -> tuple[TensorSpec, ...]:
        """What the graph takes besides the image, such as Fast R-CNN's proposals."""
        return self.inputs[1:]

    def names(self, per: str | None = None) -> list[str]:
        """Of all outputs, or of those with a row for each `per`."""
        return [spec.name for spec in self.outputs if per in (None, spec.per)]

    def side_examples(self, image: np.ndarray) -> dict[str, Any]:
        """Made-up values of the side inputs, by name."""
        return {spec.name: _EXAMPLES[spec.kind](image) for spec in self.side_inputs}
