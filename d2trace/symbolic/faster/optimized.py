"""Runs a part's training step by a rewritten graph, once that has been compared with the part."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from d2trace.errors import TraceError, first_line, tell
from d2trace.free_memory import release_free_memory
from d2trace.symbolic.faster.proof import Unprovable, prove
from d2trace.symbolic.faster.rewrite import rewrite
from d2trace.symbolic.swap_tracer import SwapTracer
from d2trace.symbolic.swapped import unswapped
from d2trace.symbolic.trace import fixed_levels, trace_mode
from d2trace.symbolic.watch import Watch, own_class
from d2trace.tracing.graphs import empty_module
from d2trace.tracing.state import CONSTANT_PREFIX, tensors_in

_MOST_FORMS = 6  # Each costs a trace and a proof, and a setting may change at every step.
_OFF_THE_HEAP = 2**25  # bytes, from which glibc maps each tensor apart


class _Form(NamedTuple):
    """For one state of the part: its hooks, layers, settings and modes."""

    watch: Watch
    modes: list[tuple[torch.nn.Module, bool]]
    run: Callable[..., Any] | None


@dataclass
class Optimized:
    path: str
    levels: int  # How many feature maps it takes, or 0 if it takes no list.
    options: dict[str, Any]
    any_layout: bool  # Whether all that takes its results is known to accept channels last.
    forms: list[_Form] = field(default_factory=list)
    unproven: _Form | None = None
    given_up: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Optimized, (self.path, self.levels, self.options, self.any_layout)

    def __call__(self, part: Any, args: Any, kwargs: Any) -> Any:
        form = next(filter(_holds, self.forms), None)
        if form is None and not self.given_up and not torch.is_inference_mode_enabled():
            form = self._new_form(part, args, kwargs)
        if form is None or form.run is None:
            return own_class(part).forward(part, *args, **kwargs)
        result = form.run(part, *args, **kwargs)
        if self.path.endswith("backbone") and _is_large(result):
            release_free_memory()  # The heads' large tensors cannot use the holes that it left.
        return result

    def take_over(self, module: Any) -> None:
        """Replaces the forward of a plain module that will not change, if that saves work."""
        if "forward" not in vars(module) and (run := self._trace(module).run):
            module.forward = partial(run, module)

    def _new_form(self, part: Any, args: Any, kwargs: Any) -> _Form | None:
        try:
            if len(self.forms) == _MOST_FORMS:
                raise Unprovable("its hooks, layers or settings keep changing")
            form = self.unproven if self.unproven and _holds(self.unproven) else self._trace(part)
            self.unproven = form
            if form.run and not prove(self.path, unswapped(part), form.run, args, kwargs):
                return None  # This batch shows nothing, so the next one is tried.
        except (TraceError, Unprovable) as error:
            tell(f"{self.path} trains at its usual speed from here on: {first_line(error)}")
            self.given_up = True
            return None
        if form.run and _is_large(args, *part.parameters()):
            # Or the proof's copies would add to the peak of the first steps.
            gc.collect()
            release_free_memory()
        self.forms.append(form)
        return form

    def _trace(self, part: Any) -> _Form:
        root, tracer = unswapped(part), SwapTracer(True, **self.options)
        vars(root).pop("forward", None)  # A wrapper, which has called us.
        fixed = fixed_levels(root, self.levels)
        graph = tracer.around_failures(root, lambda: trace_mode(root, tracer, fixed))
        run = None
        if rewrite(graph, root, self.path, self.any_layout, tracer.reads):
            (holder := empty_module()).graph = graph
            constants = {k: v for k, v in vars(root).items() if k.startswith(CONSTANT_PREFIX)}
            run = partial(_run, type(holder).forward, constants)
        modes = [(part.get_submodule(path), flag) for path, flag in tracer.modes.items()]
        return _Form(Watch(part, tracer.reads), modes, run)


def _is_large(*values: Any) -> bool:
    return sum(x.nbytes for x in tensors_in(values) if x.is_cpu) > _OFF_THE_HEAP


def _holds(form: _Form) -> bool:
    return form.watch.is_same() and all(module.training == flag for module, flag in form.modes)


def _run(forward: Any, constants: dict[str, Any], part: Any, /, *args: Any, **kwargs: Any) -> Any:
    root = unswapped(part)
    vars(root).update(constants)
    return forward(root, *args, **kwargs)
