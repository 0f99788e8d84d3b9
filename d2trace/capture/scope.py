"""The one way in to tracing a model's own code: stand-ins, branches, and what went wrong."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from d2trace.capture.explain import refusal
from d2trace.capture.own_code import own_functions
from d2trace.errors import D2TraceError
from d2trace.rewrites.registry import registered_stand_ins, rewrites_applied
from d2trace.torch_export.branches.convert import converted, modules_near
from d2trace.torch_export.branches.writes import isolate_writes
from d2trace.torch_export.exporting import export_graph
from d2trace.torch_export.findings import Findings, TraceAgain
from d2trace.torch_export.user_code import running_user_code
from d2trace.tracing.overrides import overrides_applied


@dataclass(frozen=True)
class Traced:
    """`graph` runs only after `torch_export.finishing.finish`."""

    graph: fx.GraphModule
    rewrites: list[str]  # the stand-ins that were called, for the manifest
    tunings: set[str]  # the "capture" passes that took effect
    branches: list[dict[str, Any]]  # each branch on data: file, line, code, handling
    notes: list[str]


def trace_graph(
    model: nn.Module,
    adapter: nn.Module,
    examples: dict[str, Tensor],
    free_axes: dict[str, dict[int, tuple[str, int, int]]],
    skip: Collection[str] = (),
) -> Traced:
    """Trace `adapter`, which calls `model`. Its `forward` may run more than once.

    A stock model needs only the stand-ins. Any other is helped along, and is traced again for as
    long as an attempt shows how to help it more.
    """
    modules = modules_near([*own_functions(model), *registered_stand_ins()])
    helped, one_sided = bool(modules), set[Any]()
    while True:
        findings, known = Findings(one_sided), len(one_sided)
        failure = None
        try:
            with (
                converted(modules),
                rewrites_applied(model, skip) as used,
                overrides_applied() as overridden,
                _inside_export(adapter, running_user_code(model, findings))
                if helped
                else nullcontext(),
            ):
                graph = export_graph(adapter, examples, free_axes)
            for place in findings.noise.left_in(graph):
                findings.add("random", place=place)
        except TraceAgain:
            continue
        except Exception as error:
            if isinstance(error, D2TraceError) and not findings.obstacles:
                raise
            failure = findings.unexplained(error)
            if failure is None and not findings.obstacles:
                continue
        if failure is None and not findings.obstacles:
            break
        unconverted = findings.modules_to_convert() - modules
        if helped and not unconverted and len(one_sided) == known:
            raise refusal(model, findings.obstacles, failure) from failure
        helped, modules = True, modules | unconverted
    isolate_writes(graph)
    graph.meta["helped"] = helped
    rewrites = {one.name for one in overridden} | {one.name for one in used if not one.tuning}
    tunings = {entry.tuning for entry in used if entry.tuning}
    branches = sorted(findings.branches.values(), key=lambda one: (one["file"], one["test"]))
    return Traced(graph, sorted(rewrites), tunings, branches, findings.noise.notes())


@contextmanager
def _inside_export(adapter: nn.Module, scope: Any) -> Iterator[None]:
    """`scope`, a generator's context manager, encloses each call of `adapter`."""
    adapter.forward = scope(adapter.forward)
    try:
        yield
    finally:
        del adapter.forward
