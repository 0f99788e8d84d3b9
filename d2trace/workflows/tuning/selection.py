"""Measures candidates against the budget, and picks the fastest that keeps it."""

from collections.abc import Callable
from functools import partial

from d2trace.errors import D2TraceError, InputError, VerificationError, tell
from d2trace.models.shortcuts import Shortcuts
from d2trace.workflows.processes import in_processes, results_of
from d2trace.workflows.tuning.candidates import Candidate, CandidateRunner
from d2trace.workflows.tuning.data import CONFIDENT, with_own_truth
from d2trace.workflows.tuning.finals import time_in_turns
from d2trace.workflows.tuning.losses import Losses, Yardstick, objection, worst_of
from d2trace.workflows.tuning.report import Row

_AS_TRAINED = Candidate(Shortcuts())
_LEAST_FOR_A_LOOK = 15  # images
_CLEAR = 2  # standard errors between a loss and the budget


class Selection:
    """A candidate must keep the budget on the searched images, and then on the held-out ones.

    One that fails to run is left out. `outputs` names all that the model gives.
    """

    def __init__(
        self, runner: CandidateRunner, budget: float, labelled: bool, say: Callable[[str], None]
    ) -> None:
        self.runner, self.budget, self.say = runner, budget, say
        self.rows: dict[Candidate, Row] = {}
        data = runner.data
        say(f"running the model as trained on {len(data.searched) + len(data.held_out)} images")
        runner.run(_AS_TRAINED, [*data.searched, *data.held_out])  # the processes start only once
        searched, held_out = (
            runner.run(_AS_TRAINED, ids) for ids in (data.searched, data.held_out)
        )
        self.seconds, self.outputs = searched.seconds, {*searched.outputs, *held_out.outputs}
        self.truth = "the annotations"
        if not labelled:
            data = with_own_truth(data, searched.results + held_out.results, runner.info.labels)
            self.truth = f"the model's own detections with a score of {CONFIDENT} or more"
            if data.truth.regions:
                self.truth = "the model's own results"
            tell(f"without annotations, accuracy is against {self.truth}")
        self.searched = Yardstick(data.truth, data.searched, searched.results)
        self.held_out = Yardstick(data.truth, data.held_out, held_out.results)
        first = data.searched[: len(data.searched) // 3]
        self._first_look = None
        if len(first) >= _LEAST_FOR_A_LOOK:
            self._first_look = Yardstick(data.truth, first, runner.run(_AS_TRAINED, first).results)
        if not (self.searched.has_objects and self.held_out.has_objects):
            raise InputError(
                f"too few of the images show anything, by {self.truth}\n"
                "  Pass more images with objects in them."
            )
        as_trained = self.searched.worst(searched.results)
        if as_trained.before <= budget:
            raise InputError(
                f"the model as trained scores {as_trained.before:.1f} on these images, so it has "
                "nothing to lose\n"
                "  Check that the weights, the classes and the annotations belong together."
            )

    def screen(self, shortcuts: Shortcuts) -> bool:
        """A step that is far from the budget on a third of the images is spared the others."""
        if (candidate := Candidate(shortcuts)) not in self.rows:
            row, look = self.rows.setdefault(candidate, Row(candidate)), self._first_look
            if look and look.has_objects:
                self._judge(row, look)
            if not _is_settled(row, self.budget):
                self._judge(row, self.searched)
            self._tell_of(row)
        return not self.rows[candidate].refusal

    def boldest_confirmed(self) -> Shortcuts:
        """Goes back over the steps that the search took, to one that the held-out images allow."""
        for row in reversed(self.rows.values()):
            if self._keeps_budget(row):
                return row.candidate.shortcuts
        return Shortcuts()

    def try_exports(self, candidates: list[Candidate], is_due: Callable[[int], bool]) -> bool:
        """Whether each was still due, by its place in the list, when its turn came."""

        def attempt(number: int) -> bool:
            if due := is_due(number):
                self.say(f"exporting {candidates[number]}")
                self.runner.exported(candidates[number], to_time=True)
            return due

        outcomes = in_processes(attempt, range(len(candidates)), self.runner.threads)
        exported = []
        for candidate, outcome in zip(candidates, outcomes):
            if isinstance(outcome, D2TraceError):
                self._leave_out(self.rows.setdefault(candidate, Row(candidate)), outcome)
            elif outcome:
                exported.append(row := self.rows.setdefault(candidate, Row(candidate)))
                if candidate.precision == "fp32":  # the others must run, so only if they may win
                    self._judge(row, self.searched)
        if exported:
            time_in_turns(exported, self.runner, self.say)
        return False not in outcomes

    def winner(self, exact: list[Candidate]) -> tuple[Row, Losses]:
        """With its losses on the held-out images. The `exact` ones are the last resort."""
        while True:
            finals = [row for row in self.rows.values() if row.candidate.format]
            for row in sorted(finals, key=lambda row: -row.speed):
                if not row.refusal and (losses := self._try_as_winner(row)):
                    return row, losses
            if not (untried := [one for one in exact if one not in self.rows]):
                causes = "".join(f"\n  {row.candidate}: {row.refusal}" for row in finals)
                raise VerificationError(
                    f"not even the exact model could be exported and verified{causes}\n"
                    "  `d2trace trace` with the same options explains why."
                )
            self.try_exports(untried[:1], lambda _number: True)

    def _judge(self, row: Row, yardstick: Yardstick) -> None:
        try:
            run = self.runner.run(row.candidate.measured_as, yardstick.ids)
        except D2TraceError as error:
            return self._leave_out(row, error)
        losses, is_exact = yardstick.losses(run.results), row.candidate.is_exact
        row.loss = worst_of(losses)
        row.refusal = "" if is_exact else objection(losses, self.budget, with_margin=True)
        if not row.candidate.format:
            row.speed = self.seconds / run.seconds

    def _keeps_budget(self, row: Row) -> Losses | None:
        """Those on the held-out images. That the exact model is exact, its verification shows."""
        if not row.refusal:
            self._judge(row, self.searched)
        if row.refusal:
            return None
        try:
            results = self.runner.run(row.candidate, self.held_out.ids).results
        except D2TraceError as error:
            self._leave_out(row, error)
            return None
        losses = self.held_out.losses(results)
        if row.candidate.is_exact or not (why := objection(losses, self.budget, with_margin=False)):
            return losses
        row.refusal = f"on the held-out images, {why}"
        return None

    def _try_as_winner(self, row: Row) -> Losses | None:
        self.say(f"measuring {row.candidate}")
        try:
            results_of(self.runner.exported, [row.candidate], 1)
            if losses := self._keeps_budget(row):
                self.say(f"verifying {row.candidate}")
                results_of(partial(self.runner.exported, verify=True), [row.candidate], 1)
        except D2TraceError as error:
            self._leave_out(row, error)
            return None
        self._tell_of(row)
        return losses

    def _tell_of(self, row: Row) -> None:
        self.say(f"{row.candidate}: {f'{row.speed:.1f}x, ' * bool(row.speed)}{row.outcome}")

    def _leave_out(self, row: Row, error: D2TraceError) -> None:
        row.refusal = str(error).partition("\n")[0] or "it failed"
        tell(f"{row.candidate} is left out: {row.refusal}")


def _is_settled(row: Row, budget: float) -> bool:
    """A collapse of a class needs all the images, and a failure to run needs no more."""
    if row.loss is None:
        return bool(row.refusal)
    beyond = row.loss.lost - budget if row.refusal else budget - row.loss.lost
    return beyond > _CLEAR * row.loss.error
