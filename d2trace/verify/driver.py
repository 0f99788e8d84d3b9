"""The one verifier: runs a suite's cases on the reference and the artifact, and writes the report.

Imports no framework, so that recorded results can be checked where only a runtime is.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from d2trace.errors import InputError, VerificationError
from d2trace.manifest import Manifest, Side
from d2trace.verify.branches.account import Seen, account, proven_at_export, untaken
from d2trace.verify.cases import Jitter, Mismatch, Trial
from d2trace.verify.judges.choice import Judge, judge_for
from d2trace.verify.routes import Route, routes_to

if TYPE_CHECKING:
    from d2trace.verify.branches.twins import Twins


class Refused(Exception):
    """The case cannot be run, and that is no fault of the export. The text says why."""


class Suite(ABC):
    """What the artifact of `manifest` is held to: a reference, cases, and a judge.

    A case is hashable, reads well as text, and has a `threshold` and `only_for_its_size`.
    """

    reference_name: str
    eager: Any = None  # the private copy of the module that the reference runs, if there is one
    notes: Sequence[str] = ()

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    @abstractmethod
    def choose(self, verifier: "Verifier") -> None:
        """Has `verifier.check` each case, and may choose the next by what the last one showed."""

    @abstractmethod
    def expected(self, case: Any, jitter: Jitter | None = None) -> Any:
        """The reference's result."""

    @abstractmethod
    def found(self, predictor: Any, slots: Sequence[Any]) -> list[Any]:
        """The artifact's result for each of `slots`, from one call."""

    def slots(self, case: Any) -> list[Any]:
        """The cases that fill a batch, with this one first."""
        return [case] * (self.manifest.batch or 1)

    def with_grain(self, case: Any) -> Any:
        """The case with its ties broken, or None."""
        return None

    def squared(self, case: Any, side: int) -> tuple["Suite", Any]:
        """The case as a square, and a suite whose model is given it at that size."""
        raise Refused("its size cannot be changed")

    def seen(self, case: Any, expected: Any, stand_ins: bool = True) -> Seen:
        """With `stand_ins`, the sides that the user's stand-ins take count too."""
        return Seen(frozenset(), True)

    def is_comparable(self, expected: Any) -> bool:
        return True

    def judge(self, manifest: Manifest, max_loss: float | None) -> Judge:
        return judge_for(manifest, max_loss)

    def explain(self, case: Any, error: Exception, export_fails: Callable[[], bool]) -> NoReturn:
        """Raises what it means that the reference raised `error`."""
        raise error

    def figures(self, checked: Sequence[tuple[Any, int, list[str]]]) -> dict[str, Any]:
        """For the report, from each case with how much was compared, and by which routes."""
        rows = [
            {"name": case.name, "size": list(case.image.shape[:2])}
            | ({} if case.threshold is None else {"threshold": case.threshold})
            | {"detections": count, "routes": routes}
            for case, count, routes in checked
        ]
        return {"images": rows, "detections": sum(row["detections"] for row in rows)}


class Verifier:
    """One verification of the artifact that `routes` open."""

    def __init__(
        self,
        suite: Suite,
        routes: Sequence[Route],
        max_loss: float | None = None,
        say: Callable[[str], None] = lambda _message: None,
    ) -> None:
        self.suite, self.routes, self.say, self.eager = suite, routes, say, suite.eager
        self.judge, self.branches = suite.judge(suite.manifest, max_loss), suite.manifest.branches
        self.checked: list[tuple[Any, int, list[str]]] = []
        self.seen: dict[Any, Seen] = {}  # twins are tried on the cases in this order
        self.unseen: set[Side] = set()  # the kinds of result that no case gave
        self.notes, self.not_covered = list(dict.fromkeys(suite.notes)), list[str]()

    def run(self, twins: "Twins | None" = None) -> dict[str, Any]:
        """The report. Raises unless the comparison passes."""
        self.suite.choose(self)
        branches = self.branches if self.eager is not None else []
        missing = untaken(branches, self.seen.values()) | self.unseen
        if twins is None:
            proven = proven_at_export(self.suite.manifest, missing)
        else:
            wanted = missing | untaken(branches, self.seen.values(), with_a_result=True)
            proven = twins.prove(self, wanted, self.seen, self.say)
        sides, figures = account(branches, missing, proven), self.judge.report()
        gaps = [*self.not_covered, *sides["not_covered"], *figures.pop("not_covered", ())]
        return {
            "passed": True,
            "reference": self.suite.reference_name,
            "routes": [route.name for route in self.routes],
            **self.suite.figures(self.checked),
            **figures,
            "notes": self.notes,
            "forced": sides["forced"],
            "not_covered": gaps,
        }

    def check(self, case: Any, known: Any = None) -> Any:
        """The reference's result, which is `known` if it has been run; None if it refuses."""
        self.say(f"verifying on {case}")
        compared, routes = dict[int, int](), dict[str, None]()
        try:
            for trial in self.trials(case, known):
                compared.setdefault(trial.slot, self.judge.weigh(trial))
                routes[trial.route] = None
                known = trial.expected if known is None else known
        except Refused as refusal:
            self.not_covered.append(str(refusal))
            return None
        self.seen[case] = self.suite.seen(case, known)
        self.checked.append((case, sum(compared.values()), [*routes]))
        return known

    def trials(self, case: Any, known: Any = None) -> Iterator[Trial]:
        """Every slot of a batch, by every route."""
        suite, slots = self.suite, self.suite.slots(case)
        try:
            wanted = [suite.expected(slots[0]) if known is None else known]
            wanted += map(suite.expected, slots[1:])
        except VerificationError:
            raise
        except Exception as error:
            suite.explain(case, error, partial(self._fails, case, slots))

        def noisy() -> Iterator[Trial] | None:
            grainy = suite.with_grain(case)
            return grainy and self.trials(grainy)

        is_batch = bool(suite.manifest.batch)
        brief = case.only_for_its_size and wanted[0].is_large
        others = [route for route in self.routes[1:] if route.every_case or not brief]
        for route in [*self.routes[:1], *others]:
            for slot, found in enumerate(self._run(route, case, slots)):
                where = f"{case}" + f", as image {slot + 1} of the batch" * is_batch
                if case.threshold is not None:
                    where += f", at a score threshold of {case.threshold:.3g}"
                where += f", run by {route.name}" if len(self.routes) > 1 else ""
                rerun = partial(suite.expected, slots[slot])
                yield Trial(case, slot, route.name, where, wanted[slot], found, rerun, noisy)

    def observe(self, case: Any, stand_ins: bool, square: int) -> Seen:
        """For twins. Raises if the reference gives no result that could be compared."""
        suite, case = self.suite.squared(case, square) if square else (self.suite, case)
        if not suite.is_comparable(expected := suite.expected(case)):
            raise Refused("the model gives NaN or infinity")
        return suite.seen(case, expected, stand_ins)

    def compare(self, case: Any, square: int, folder: Path, manifest: Manifest) -> None:
        """For twins, whose files are in `folder`."""
        suite, case = self.suite.squared(case, square) if square else (self.suite, case)
        (suite := copy.copy(suite)).manifest = replace(manifest, branches=[])
        twin = Verifier(suite, routes_to(folder, manifest))
        try:
            for trial in twin.trials(case):
                twin.judge.weigh(trial)
                # A lossy judge allows this, and so does a score that sits on the threshold.
                if manifest.part is None and bool(len(trial.found)) != bool(len(trial.expected)):
                    raise VerificationError(f"the export and the model differ on {trial.where}")
        except Refused as refusal:
            raise VerificationError(str(refusal)) from refusal

    def _fails(self, case: Any, slots: Sequence[Any]) -> bool:
        try:
            self._run(self.routes[0], case, slots)
        except Mismatch:
            return True
        return False

    def _run(self, route: Route, case: Any, slots: Sequence[Any]) -> list[Any]:
        try:
            predictor = route.as_saved  # always, as later ones may share its weights
            if case.threshold is not None:
                predictor = route.open(score_threshold=case.threshold)
        except InputError:
            raise
        except Exception as error:
            raise VerificationError(f"{route.name} cannot open the export\n  {error}") from error
        try:
            return self.suite.found(predictor, slots)
        except Exception as error:  # each runtime has its own exception classes
            message = f"the export fails to run on {case}\n  {str(error).strip()}"
            raise Mismatch(message, case) from error
