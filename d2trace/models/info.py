"""What a config knows about a model that the `nn.Module` itself does not."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.manifest import Labels, TensorSpec
from d2trace.signature import at_depth

INFO_ATTRIBUTE = "d2trace_info"


@dataclass(frozen=True)
class InputRule:
    """How detectron2 prepares a test image for this model.

    The short side is resized to `min_size` unless the long side would pass `max_size`.
    `fixed_size` (height, width) replaces that rule; with neither, the image keeps its size.
    Only three channels are ever reordered. `dtype` is that of the tensor which the model is given:
    float32 from `DefaultPredictor`, uint8 from a test loader.
    `ranges` is set for a model that takes 16-bit or float values as they are stored: a dark and a
    bright value for each of the image's channels, by which made-up pictures are scaled.
    """

    channel_order: str = "BGR"
    min_size: int = 0
    max_size: int = 0
    fixed_size: tuple[int, int] | None = None
    channels: int = 3
    dtype: str = "float32"
    ranges: tuple[tuple[float, float], ...] | None = None

    @property
    def pixel_type(self) -> str:
        """Of the image before it is resized."""
        return "float32" if self.ranges else "uint8"

    @property
    def grey_level(self) -> float:
        """What a step of 1 is to a model that takes bytes."""
        return min(high - low for low, high in self.ranges or [(0, 255)]) / 255

    def at_depth(self, picture: np.ndarray) -> np.ndarray:
        return at_depth(picture, self.ranges)


def input_rule(
    setting: str, order: str, channels: int, dtype: str, ranges: Any = None, **sizes: Any
) -> InputRule:
    """The rule for the image format `order`, which the config gives as `setting`.

    `ranges` are in the model's order of channels.
    """
    if ranges:
        rule = input_rule(setting, order, channels, dtype, **sizes)
        ranges = ranges[::-1] if rule.channel_order == "BGR" else ranges
        return replace(rule, dtype="float32", ranges=ranges)
    if order in ("L", "RGBA"):  # DefaultPredictor refuses these, which leaves the test loader
        return InputRule(order, channels=len(order), dtype="uint8", **sizes)
    if order not in ("BGR", "RGB"):
        raise InputError(f"{setting} is {order}; only BGR and RGB, L and RGBA are supported")
    if channels != 3:
        order = "as given"
    return InputRule(order, channels=channels, dtype="float32" if channels > 4 else dtype, **sizes)


@dataclass(frozen=True)
class ModelInfo:
    """`source` is plain JSON, enough to build the model again.

    `proposal_limit` is set for models that take proposals as an input.
    `reference_notes` says where the eager model had to differ from stock detectron2 to run.
    `notes` says what the user should know of it. `augments` is set if its config asks for test-time
    augmentation, and `evaluates_ema` if it asks for averaged weights.
    `recipe`, a `config.recipe.Recipe`, can build it again in this process. `threshold_copy` says
    why its score threshold cannot change once it is built.
    `examples` are those of the tensors that it takes besides the image. `further` describes them
    as inputs of a graph, once the model has been asked.
    """

    rule: InputRule
    labels: Labels = field(default_factory=Labels)
    proposal_limit: int | None = None
    source: dict[str, Any] = field(default_factory=dict)
    reference_notes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    augments: bool = False
    evaluates_ema: bool = False
    recipe: Any = field(default=None, compare=False, repr=False)
    threshold_copy: str | None = None
    examples: dict[str, np.ndarray] | None = field(default=None, compare=False, repr=False)
    further: tuple[TensorSpec, ...] = ()

    def for_squares(self, side: int) -> "ModelInfo":
        """With a resize that leaves such a square image as it is. For 0, with its own."""
        rule = replace(self.rule, min_size=side, max_size=max(self.rule.max_size, 2 * side))
        return replace(self, rule=rule) if side else self
