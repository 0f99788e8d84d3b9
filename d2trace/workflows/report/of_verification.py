"""Watches a verification, for the report's pictures, cases and speed."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from d2trace.errors import VerificationError, first_line
from d2trace.verify.cases import Case, Trial
from d2trace.verify.driver import Verifier
from d2trace.workflows.bench import runners
from d2trace.workflows.report.content import EXPORT, ORIGINAL, Block, Report
from d2trace.workflows.report.differences import EXACT, VISIBLE, difference
from d2trace.workflows.report.pictures import Gallery, pair_of
from d2trace.workflows.report.speed import add_speed

_ROUNDS, _ENOUGH_SECONDS = 7, 10


def run_watched(verifier: Verifier, report: Report | None, twins: Any = None) -> dict[str, Any]:
    """`verifier.run(twins)`."""
    if report is None:
        return verifier.run(twins)
    verifier.judge = watcher = _Watcher(verifier)
    report.manifests = {report.name: verifier.suite.manifest}
    try:
        report.verification = verification = verifier.run(twins)
    except VerificationError:
        report.verification = {**verifier.suite.figures(verifier.checked), "failed": watcher.failed}
        raise
    finally:
        report.pictures = watcher.gallery.pairs
    if verifier.suite.manifest.part is None:
        verifier.say("timing it for the report")
        _time(verifier, report)
    return verification


class _Watcher:
    """A judge that leaves every decision to the verifier's own."""

    def __init__(self, verifier: Verifier) -> None:
        self._judge, self._suite, self.gallery = verifier.judge, verifier.suite, Gallery()
        self.failed: str | None = None  # the case

    def report(self) -> dict[str, Any]:
        return self._judge.report()

    def weigh(self, trial: Trial) -> int:
        try:
            return self._judge.weigh(trial)
        except VerificationError:
            self.failed = str(trial.case)
            raise
        finally:
            try:
                if self._suite.manifest.part is None:
                    self._offer(trial)
            except Exception as error:  # a broken export can give anything
                words = f"The results on {trial.where} cannot be drawn: {first_line(error)}"
                self.gallery.offer(trial, (bool(self.failed),), lambda: words)

    def _offer(self, trial: Trial) -> None:
        """The user's own pictures come first, of those that show about as much."""
        case, is_exact = trial.case, self._suite.manifest.precision == "fp32"
        found = difference(trial.expected, trial.found, EXACT if is_exact else VISIBLE)
        is_usual, is_own = case.threshold is None, case.name in getattr(self._suite, "samples", ())
        rank = bool(self.failed), is_usual, found.is_visible, is_own, found.amount
        title = f"{trial.where if self.failed else case}"
        if trial.slot and not self.failed:
            title += f", as image {trial.slot + 1} of the batch"
        sides = {ORIGINAL: trial.expected, EXPORT: trial.found}

        def make() -> Block:
            image = self._suite.slots(case)[trial.slot].image
            return pair_of("Failed on " * bool(self.failed) + title, image, sides, found)

        self.gallery.offer((case, trial.slot), rank, make)


def _time(verifier: Verifier, report: Report) -> None:
    """In turns, on the first case, which both sides have run before."""
    case: Case = verifier.checked[0][0]
    torch, contenders = sys.modules.get("torch"), dict[str, Callable[[Any], int]]()
    if torch and (reference := getattr(verifier.suite, "reference", None)):
        contenders[ORIGINAL] = runners.eager(lambda: reference, torch.get_num_threads())
    contenders[EXPORT] = partial(runners.detect, verifier.routes[0].as_saved)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    while (done := len(seconds[EXPORT])) < _ROUNDS:
        if done >= 3 and sum(map(sum, seconds.values())) > _ENOUGH_SECONDS:
            break
        for name, detect in contenders.items():
            time.sleep(runners.SETTLE_SECONDS)
            started = time.perf_counter()
            detect(case.image)
            seconds[name].append(time.perf_counter() - started)
    threads = torch.get_num_threads() if torch else None
    add_speed(report, seconds, f"{done} runs on {case}", threads)
