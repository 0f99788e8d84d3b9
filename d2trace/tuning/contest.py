"""Measures candidates against the budget, and publishes the fastest that fits."""

import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path

from d2trace.errors import InputError, VerificationError, tell
from d2trace.manifest import Manifest
from d2trace.models.shortcuts import Shortcuts
from d2trace.publish import staged
from d2trace.tuning.data import CONFIDENT, with_own_truth
from d2trace.tuning.finals import time_in_turns
from d2trace.tuning.losses import Yardstick
from d2trace.tuning.processes import in_processes
from d2trace.tuning.report import Row, write_report
from d2trace.tuning.workshop import Candidate, Workshop

_AS_TRAINED = Candidate(Shortcuts())


class Contest:
    """A candidate fits if its loss, plus one standard error, is within the budget."""

    def __init__(
        self, shop: Workshop, budget: float, labelled: bool, say: Callable[[str], None]
    ) -> None:
        self.shop, self.budget, self.say = shop, budget, say
        self.rows: list[Row] = []
        self.notes: list[str] = []
        data = shop.data
        say(f"running the model as trained on {len(data.searched) + len(data.held_out)} images")
        (searched, self.seconds), (held_out, _) = (
            shop.results(_AS_TRAINED, kept) for kept in (False, True)
        )
        self.truth = "the annotations"
        if not labelled:
            data = with_own_truth(data, searched + held_out, shop.info.labels)
            self.truth = f"the model's own detections with a score of {CONFIDENT} or more"
            tell(f"without annotations, AP is against {self.truth}; real AP usually moves less")
        for ids in (data.searched, data.held_out):
            if not any(entry["image_id"] in ids for entry in data.truth.data["annotations"]):
                raise InputError(
                    f"too few of the images show anything, by {self.truth}\n"
                    "  Pass more images with objects in them."
                )
        self.searched = Yardstick(data.truth, data.searched, searched)
        self.held_out = Yardstick(data.truth, data.held_out, held_out)
        as_trained = self.searched.worst(searched)
        if as_trained.before <= budget:
            raise InputError(
                f"the model as trained has {as_trained.before:.1f} AP on these images, so it has "
                "nothing to lose\n"
                "  Check that the weights, the classes and the annotations belong together."
            )

    def screen(self, shortcuts: Shortcuts) -> bool:
        candidate = Candidate(shortcuts)
        if known := [row for row in self.rows if row.candidate == candidate]:
            return known[0].fits
        if not self._runs(candidate):
            return False
        row = self._judge(candidate)
        self.say(f"{candidate}: {row.speed:.1f}x, {row.outcome}")
        return row.fits

    def try_exports(self, candidates: list[Candidate], is_due: Callable[[int], bool]) -> bool:
        """Whether each was still due, by its place in the list, when its turn came."""

        def attempt(number: int) -> bool | None:
            if not is_due(number):
                return None
            self.say(f"exporting {candidates[number]}")
            return self._runs(candidates[number])

        outcomes = in_processes(attempt, range(len(candidates)), self.shop.threads)
        for candidate in compress(candidates, outcomes):
            self.say(f"{candidate}: {self._judge(candidate).outcome}")
        return None not in outcomes

    def _runs(self, candidate: Candidate) -> bool:
        try:
            if candidate.format:
                self.shop.exported(candidate)
            self.shop.results(candidate.measured_as)
        except Exception as error:  # each runtime has its own classes, and the others may do
            if candidate.measured_as == _AS_TRAINED or isinstance(error, OSError):
                raise
            tell(f"{candidate} is left out: {(str(error).strip() or repr(error)).splitlines()[0]}")
            return False
        return True

    def _judge(self, candidate: Candidate) -> Row:
        results, seconds = self.shop.results(candidate.measured_as)
        loss = self.searched.worst(results)
        fits = loss.lost + loss.error <= self.budget or candidate.measured_as == _AS_TRAINED
        row = Row(candidate, loss, fits, self.seconds / seconds, raced=candidate.format is not None)
        self.rows.append(row)
        return row

    def publish(self, output: str | os.PathLike[str]) -> Manifest:
        finals = [row for row in self.rows if row.raced]
        time_in_turns(finals, self.shop, self.say)
        winner, folder = self._fastest_verified(finals)
        losses = self.held_out.losses(self.shop.results(winner.candidate, held_out=True)[0])
        worst = max((by_metric["AP"] for by_metric in losses.values()), key=lambda loss: loss.lost)
        if worst.lost > self.budget:
            self.notes.append(
                f"on the held-out images it loses {worst.lost:.1f} AP, which is over the budget; "
                "tune again with more images or a smaller --max-ap-loss"
            )
        elif worst.high > self.budget:
            self.notes.append(
                f"the held-out images cannot rule out a loss of {worst.high:.1f} AP; measure it "
                "on more with `d2trace eval`"
            )
        tell(*self.notes)
        manifest, shortcuts = Manifest.read(folder), asdict(winner.candidate.shortcuts)
        tuning = {
            "choice": str(winner.candidate),
            "speed": winner.speed,
            "threads": self.shop.threads,
            "max_ap_loss": self.budget,
            "truth": self.truth,
            "searched_images": len(self.searched.ids),
            "held_out_images": len(self.held_out.ids),
            "held_out_loss": {
                task: {m: loss._asdict() for m, loss in by.items()} for task, by in losses.items()
            },
        }
        source = {**manifest.source, **self.shop.info.source, "shortcuts": shortcuts}
        source["live"] = bool(self.shop.info.source.get("live"))
        manifest = replace(
            manifest, source=source, tuning=tuning, notes=[*manifest.notes, *self.notes]
        )
        with staged(output, manifest.checksums) as staging:
            for name in manifest.checksums:
                shutil.copyfile(folder / name, staging / name)
            manifest.write(staging)
        write_report(self.shop.folder.parent, tuning, self.rows, winner)
        self.shop.drop_exports()
        return manifest

    def _fastest_verified(self, finals: list[Row]) -> tuple[Row, Path]:
        for row in sorted(finals, key=lambda row: -row.speed):
            if row.fits and not row.refusal:
                self.say(f"verifying {row.candidate}")
                try:
                    return row, self.shop.exported(row.candidate, verify=True)
                except VerificationError as error:
                    row.refusal = str(error).splitlines()[0]
                    tell(f"{row.candidate} is left out: {row.refusal}")
        raise VerificationError(
            "no export is within the budget and verifies\n"
            "  Allow fp32, or raise --max-ap-loss. `d2trace trace` explains a failed verification."
        )
