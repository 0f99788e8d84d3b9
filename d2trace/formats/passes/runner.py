"""What a pass is, and the one runner that skips and records them. Imports no framework."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

from d2trace.settings import ExportSettings

# capture: a stand-in that only saves time. graph: on the captured GraphModule.
# file: on a format's own graph, as it is saved. load: on the graph that `d2trace.load` has read.
# converted: after those, on the very graph that is written.
Stage = Literal["capture", "graph", "file", "converted", "load"]
Apply = Callable[[Any, ExportSettings], bool]


def for_cpu(settings: ExportSettings) -> bool:
    return settings.tuned_for_cpu


@dataclass(frozen=True)
class Pass:
    """`apply` changes a graph in place, and says whether it did.

    A pass that is not `optional` is needed for a right file, and `--skip-pass` does not take it.
    """

    name: str
    stage: Stage
    apply: Apply
    when: Callable[[ExportSettings], bool] = lambda settings: True
    optional: bool = True


def passes_in(package: str) -> Callable[..., Pass]:
    """Declares passes that are each the `apply` of a file of their name in `package`.

    It is imported on first use: lists of passes are read where their libraries are missing.
    """

    def declare(name: str, stage: Stage, when: Any = Pass.when, optional: bool = True) -> Pass:
        def apply(graph: Any, settings: ExportSettings) -> bool:
            return import_module(f".{name}", package).apply(graph, settings)

        return Pass(name, stage, apply, when, optional)

    return declare


@dataclass
class PassRunner:
    """Runs `passes` a stage at a time. `applied` collects those that changed something."""

    passes: Iterable[Pass]
    settings: ExportSettings
    applied: list[Pass] = field(default_factory=list)

    def due(self, stage: Stage) -> list[Pass]:
        return [
            one
            for one in self.passes
            if one.stage == stage
            and one.when(self.settings)
            and not (one.optional and one.name in self.settings.skip_passes)
        ]

    def run(self, stage: Stage, graph: Any, tidy: Callable[[Any], Any] | None = None) -> bool:
        """`tidy` follows each pass that changed the graph. Returns whether any did."""
        before = len(self.applied)
        for one in self.due(stage):
            if one.apply(graph, self.settings):
                self.applied.append(one)
                if tidy is not None:
                    tidy(graph)
        return len(self.applied) > before

    def names(self, *stages: Stage) -> list[str]:
        return [one.name for one in self.applied if one.stage in stages]
