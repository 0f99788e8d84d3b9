"""What a graph takes and gives, as data. Imports no framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from d2trace.examples import Arrays, made_up, stretched
from d2trace.manifest import Manifest, TensorSpec

IMAGE, PROPOSALS, COUNT = "image", "proposals", "num_detections"
CLASS_SCORES = "class_scores"  # N x K. It is handled as any field that a model sets itself.
VOCABULARY = "vocabulary"  # the kind of an input whose entries are the classes
# Names of the axes that follow the image: as it is given, and as the model gets it.
SIDES, RESIZED_SIDES = ("height", "width"), ("resized_height", "resized_width")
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


def as_keywords(side_inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Side inputs by name, as a predictor or a reference takes them."""
    further = dict(side_inputs)
    keywords = {PROPOSALS: further.pop(PROPOSALS)} if PROPOSALS in further else {}
    return keywords | ({"inputs": further} if further else {})


@dataclass(frozen=True)
class Signature:
    """Inputs and outputs, each with its name, type, axes, kind and what a row stands for.

    `rule` is a manifest's `preprocessing`. `examples` are those of the further inputs, if known.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...] = ()
    rule: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    examples: Arrays | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, manifest: Manifest, examples: Arrays | None = None) -> "Signature":
        """The first release recorded no kinds, and its names tell them."""
        kinds = {name: kind for name, (_, kind) in KNOWN_OUTPUTS.items()}
        kinds |= {IMAGE: "image", PROPOSALS: "box"}

        def with_kinds(specs: list[TensorSpec]) -> tuple[TensorSpec, ...]:
            return tuple(
                spec if spec.example else replace(spec, kind=kinds.get(spec.name, spec.kind))
                for spec in specs
            )

        inputs, outputs = with_kinds(manifest.inputs), with_kinds(manifest.outputs)
        return cls(inputs, outputs, manifest.preprocessing, examples)

    @property
    def image(self) -> TensorSpec:
        return self.inputs[0]

    @property
    def channels(self) -> int:
        return int(self.image.shape[-1])

    @property
    def side_inputs(self) -> tuple[TensorSpec, ...]:
        """What the graph takes besides the image: Fast R-CNN's proposals, then further inputs."""
        return self.inputs[1:]

    @property
    def takes_proposals(self) -> bool:
        return any(spec.name == PROPOSALS for spec in self.side_inputs)

    @property
    def further(self) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in self.side_inputs if spec.example)

    def free_axes(self) -> dict[str, tuple[int, int]]:
        """Of the further inputs, by name: the least length, and that of the example."""
        return {
            str(axis): (spec.least(axis), length)
            for spec in self.further
            if spec.example
            for axis, length in zip(spec.shape, spec.example.shape)
            if axis in spec.example.least
        }

    def sides(self, height: int, width: int) -> dict[Any, int]:
        """The lengths of the axes that follow an image, with detectron2's rounding."""
        size = self.rule.get("fixed_size") or (height, width)
        if (short := self.rule.get("min_size")) and not self.rule.get("fixed_size"):
            scale = short / min(height, width)
            exact = (short, scale * width) if height < width else (scale * height, short)
            shrink = min(self.rule["max_size"] / max(exact), 1)
            size = [max(int(side * shrink + 0.5), 1) for side in exact]
        return dict(zip((*SIDES, *RESIZED_SIDES), (height, width, *size)))

    def names(self, per: str | None = None) -> list[str]:
        """Of all outputs, or of those with a row for each `per`."""
        return [spec.name for spec in self.outputs if per in (None, spec.per)]

    def side_examples(self, image: np.ndarray) -> Arrays:
        """Values of the side inputs that go with `image`, by name: the examples, or made up."""
        arrays = {PROPOSALS: drawn_proposals(image)} if self.takes_proposals else {}
        lengths = self.sides(*image.shape[:2]) if self.further else {}
        lengths |= {axis: usual for axis, (_, usual) in self.free_axes().items()}
        for spec in self.further:
            assert spec.example is not None
            if (example := (self.examples or {}).get(spec.name)) is None:
                shape = [int(lengths.get(axis, axis)) for axis in spec.shape]
                arrays[spec.name] = made_up(spec.example, spec.dtype, shape)
            else:
                own = zip(spec.shape, example.shape)
                shape = [lengths[a] if a in (*SIDES, *RESIZED_SIDES) else n for a, n in own]
                arrays[spec.name] = stretched(example, shape)
        return arrays
