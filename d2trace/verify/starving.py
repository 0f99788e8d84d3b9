"""Forces the case of no rows where no image gives it: a twin of the model, with a threshold at 1.

The threshold is a constant of the graph, so the twin is exported too. The names only suggest what
to try. What counts is that eager takes the side, and that the twin's file then agrees with it.
"""

import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from d2trace.capture.working_copy import working_copy
from d2trace.errors import TraceError, VerificationError
from d2trace.manifest import Manifest
from d2trace.settings import ExportSettings
from d2trace.signature import Signature
from d2trace.torch_export.branches.heap import has_own_attributes
from d2trace.tracing.watch import Side
from d2trace.verify.branches import WITHOUT
from d2trace.verify.candidates import routes_to
from d2trace.verify.cases import Case
from d2trace.verify.judges import judge_for
from d2trace.verify.reference import Reference
from d2trace.verify.trials import Bench

_THRESHOLD = re.compile(r"thr|_th(_|$)|conf|min_score|cutoff", re.IGNORECASE)


@dataclass(frozen=True)
class Starving:
    """`write(twin, folder)` exports a twin just as `model` was exported."""

    model: nn.Module
    reference: Reference
    manifest: Manifest
    settings: ExportSettings
    write: Callable[[nn.Module, Path], Manifest]

    def __call__(self, wanted: set[Side], image: np.ndarray) -> set[Side]:
        """The sides on which a twin agreed with its export. Raises if one did not."""
        proven: set[Side] = set()
        for name in dict.fromkeys(name for _, name in _thresholds(self.model)):
            if proven >= wanted:
                break
            twin = working_copy(self.model, None, False)
            for holder in [holder for holder, own in _thresholds(twin) if own == name]:
                setattr(holder, name, 1.0)
            proven |= self._proven_by(twin, Case(f"`{name}` at 1", image), wanted - proven)
        return proven

    def _proven_by(self, twin: nn.Module, case: Case, wanted: set[Side]) -> set[Side]:
        eager = working_copy(twin, self.settings.score_threshold, self.settings.features)
        reference, signature = Reference(eager, self.reference.info), Signature.of(self.manifest)
        bench = Bench(reference, signature, self.manifest.batch, [])
        bench.branches = self.manifest.branches
        try:
            expected = bench.expected(case)
        except Exception:  # the model cannot run with that value
            return set()
        counts = {"detections": len(expected), "segments": len(expected.segments or ())}
        reached = {*expected.sides, *(WITHOUT[key] for key in counts if not counts[key])}
        if not wanted & reached:
            return set()
        with tempfile.TemporaryDirectory() as folder:
            try:
                manifest = self.write(twin, Path(folder))
            except TraceError:  # the value leads to code that the model itself never runs
                return set()
            if manifest.branches != self.manifest.branches:
                return set()
            bench.routes, judge = routes_to(Path(folder), manifest), judge_for(manifest)
            for trial in bench.trials(case, expected):
                judge.weigh(trial)
                if bool(len(trial.found)) != bool(len(trial.expected)):  # a lossy judge allows it
                    raise VerificationError(f"the export and the model differ on {trial.where}")
        return reached


def _thresholds(model: nn.Module) -> Iterator[tuple[Any, str]]:
    for module in model.modules():
        for holder in (module, *filter(has_own_attributes, vars(module).values())):
            for name, value in vars(holder).items():
                if isinstance(value, float) and 0 <= value < 1 and _THRESHOLD.search(name):
                    yield holder, name
