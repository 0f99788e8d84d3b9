"""What a config knows about a model that the `nn.Module` itself does not."""

from dataclasses import dataclass, field
from typing import Any

from d2trace.manifest import Labels

INFO_ATTRIBUTE = "d2trace_info"


@dataclass(frozen=True)
class InputRule:
    """How detectron2 prepares a test image for this model.

    The short side is resized to `min_size` unless the long side would pass `max_size`.
    `fixed_size` (height, width) replaces that rule; with neither, the image keeps its size.
    """

    channel_order: str = "BGR"
    min_size: int = 0
    max_size: int = 0
    fixed_size: tuple[int, int] | None = None
    channels: int = 3


@dataclass(frozen=True)
class ModelInfo:
    """`source` is plain JSON, enough to build the model again.

    `proposal_limit` is set for models that take proposals as an input.
    `reference_notes` says where the eager model had to differ from stock detectron2 to run.
    `notes` names what would change the results and is left out, such as test-time augmentation.
    """

    rule: InputRule
    labels: Labels = field(default_factory=Labels)
    proposal_limit: int | None = None
    source: dict[str, Any] = field(default_factory=dict)
    reference_notes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
