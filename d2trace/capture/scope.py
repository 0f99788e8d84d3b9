"""The one way in to tracing a model's own code: stand-ins, branches, and what went wrong."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from torch import Tensor, fx, nn

from d2trace.capture.captured import Captured
from d2trace.capture.graph.exporting import export_graph
from d2trace.capture.graph.outline import drop_trials
from d2trace.capture.module.boundaries import calls_noted
from d2trace.capture.own_code.branches.convert import converted, modules_near
from d2trace.capture.own_code.branches.plan import Plan
from d2trace.capture.own_code.branches.writes import isolate_writes
from d2trace.capture.own_code.carried import State
from d2trace.capture.own_code.discovery import Activity, nothing_swallowed, own_functions
from d2trace.capture.own_code.explain import refusal
from d2trace.capture.own_code.findings import Findings, TraceAgain
from d2trace.capture.own_code.ownership import is_own
from d2trace.capture.own_code.torch_calls import running_user_code
from d2trace.capture.own_code.user_patches import hidden_by_patches
from d2trace.capture.own_code.uses import text_matters
from d2trace.capture.own_code.weights import settle_weights
from d2trace.capture.rewrites.registry import registered_stand_ins, rewrites_applied
from d2trace.errors import D2TraceError, TraceError
from d2trace.settings import ExportSettings
from d2trace.tracing.overrides import overrides_applied
from d2trace.tracing.source import is_installed


def trace_graph(
    model: nn.Module,
    adapter: nn.Module,
    examples: dict[str, Tensor],
    free_axes: dict[str, dict[int, tuple[str, int, int]]],
    settings: ExportSettings,
    eager: Activity,
) -> Captured:
    """Trace `adapter`, which calls `model`. Its `forward` may run more than once.

    `eager` is what the model's own code did on real inputs.
    """
    own = own_functions(model)
    export = partial(export_graph, adapter, examples, free_axes)
    tracer = _Tracer(model, adapter, export, settings, State([model, *own], eager.varying))
    tracer.modules = modules_near([*own, *registered_stand_ins()])
    tracer.modules |= {space["__name__"] for space in eager.functions.values()}
    with nothing_swallowed(own, eager) as activity:
        tracer.on_error = activity.note
        traced = tracer.trace()

    def again() -> fx.GraphModule | None:
        with suppress(TraceError):
            return tracer.trace().graph
        return None

    tracer.state.check(traced.graph, again)
    settle_weights(traced.graph)
    isolate_writes(traced.graph)
    return traced


class _Tracer:
    """A stock model needs only the stand-ins. Any other is helped along, and is traced again for
    as long as an attempt shows how to help it more."""

    def __init__(
        self,
        model: nn.Module,
        adapter: nn.Module,
        export: Callable[[], fx.GraphModule],
        settings: ExportSettings,
        state: State,
    ) -> None:
        self.model, self.adapter, self.export, self.state = model, adapter, export, state
        self.skip, self.plan = settings.skip_passes, Plan(dict(settings.forced))
        self.numbers = settings.numbers
        self.on_error: Callable[[Exception], None] = lambda _error: None
        self.modules: set[str] = set()  # those whose code is converted

    def trace(self) -> Captured:
        helped = bool(self.modules)
        while True:
            findings, known, failure = Findings(self.plan, self.modules), self.plan.size(), None
            try:
                traced = self._attempt(findings, helped)
                if not findings.obstacles:
                    return traced
            except TraceAgain:
                continue
            except Exception as error:
                if isinstance(error, D2TraceError) and not findings.obstacles:
                    raise
                failure = findings.unexplained(error)
            unconverted = findings.modules_to_convert() - self.modules
            if helped and not unconverted and self.plan.size() == known:
                self.plan.give_up(self.plan.may_go)
                if self.plan.size() == known:
                    self.plan.kept = dict.fromkeys(self.plan.kept, False)
                if self.plan.size() == known:
                    raise refusal(self.model, findings.obstacles, failure) from failure
            helped = True
            self.modules |= unconverted

    def _attempt(self, findings: Findings, helped: bool) -> Captured:
        @contextmanager
        def around_the_call() -> Iterator[None]:
            with running_user_code(self.model, findings), self.state.taken_back(findings):
                yield

        with (
            ExitStack() as stack,
            converted(self.modules, self.numbers, self.plan.statements()),
            rewrites_applied(self.model, self.skip, hidden_by_patches(self.model)) as used,
            overrides_applied() as overridden,
            calls_noted(self.adapter) as calls,
            _inside_export(self.adapter, around_the_call()) if helped else nullcontext(),
        ):
            findings.on_call = partial(self._convert_when_called, stack)
            findings.on_error = self.on_error
            graph = self.export()
        if not findings.obstacles:
            drop_trials(graph)
        for place in findings.noise.left_in(graph):
            findings.add("random", place=place)
        findings.refuse_lost_branches()
        _refuse_texts(findings)
        roundings = {str(result.node.expr): place for result, place in findings.roundings}
        graph.meta.update(helped=helped, roundings=roundings, calls=calls)
        rewrites = {one.name for one in overridden} | {one.name for one in used if not one.tuning}
        tunings = {entry.tuning for entry in used if entry.tuning}
        branches = sorted(findings.branches.values(), key=lambda one: (one["file"], one["test"]))
        return Captured(graph, sorted(rewrites), tunings, branches, findings.noise.notes())

    def _convert_when_called(self, stack: ExitStack, function: Any) -> None:
        """Code that runs only on a side of a branch has not been seen before."""
        function = function.func if type(function) is partial else function
        if inspect.isfunction(function) or inspect.ismethod(function):
            space = getattr(inspect.unwrap(function), "__globals__", {})
        else:
            kind = function if isinstance(function, type) else type(function)
            space = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        name = str(space.get("__name__"))
        if (
            name not in self.modules
            and is_own(space)
            and not is_installed(str(space.get("__file__")))
        ):
            self.modules.add(name)
            stack.enter_context(converted([name], self.numbers, self.plan.statements()))


def _refuse_texts(findings: Findings) -> None:
    for stack in findings.texts:
        # detectron2's own texts are messages, or what the `str` of one of its objects gives.
        while stack and stack[0].frame.f_code.co_name in ("__str__", "__repr__"):
            stack = stack[1:]
        lines = [(at.file, at.line) for at in stack]
        if stack and is_own(stack[0].frame.f_globals) and text_matters(lines):
            findings.add("text", place=stack[0])


@contextmanager
def _inside_export(adapter: nn.Module, scope: Any) -> Iterator[None]:
    """`scope`, a generator's context manager, encloses each call of `adapter`."""
    adapter.forward = scope(adapter.forward)
    try:
        yield
    finally:
        del adapter.forward
