"""What capture gives: a graph, and what is known of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from d2trace.manifest import TensorSpec
from d2trace.signature import THRESHOLD_NAME, Signature


@dataclass(frozen=True)
class Captured:
    """`graph` runs only once the "graph" passes have. The properties follow their changes."""

    graph: fx.GraphModule
    rewrites: list[str]  # the stand-ins that were called, for the manifest
    tunings: set[str]  # the "capture" passes that took effect
    branches: list[dict[str, Any]]  # each branch on data: file, line, code, handling
    notes: list[str]  # where the graph offers less than was asked for
    own_code: bool = False
    inputs: tuple[TensorSpec, ...] = ()
    describe: Callable[[str, Tensor], TensorSpec] | None = None  # one output
    limits: dict[str, float] = field(default_factory=dict)  # the thresholds of the last step
    threshold_fixed_by: str | None = None
    part: dict[str, Any] | None = None  # how it is called, if it is no whole model

    @property
    def signature(self) -> Signature:
        assert self.describe is not None
        results = self.graph.graph.output_node().args[0].items()
        return Signature(self.inputs, tuple(self.describe(n, r.meta["val"]) for n, r in results))

    @property
    def thresholds(self) -> dict[str, float]:
        """As the manifest records them."""
        if hasattr(self.graph, THRESHOLD_NAME) and not (self.threshold_fixed_by or self.part):
            return self.limits
        return {"fixed_score" if name == "score" else name: v for name, v in self.limits.items()}

    @property
    def threshold_only_filters(self) -> bool:
        """Past it, a stock detector treats each detection alone, or by those with more score."""
        return not (self.own_code or self.part or "panoptic" in self.signature.names())
