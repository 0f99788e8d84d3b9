"""What a search found, for the console and for the report."""

import io
from dataclasses import dataclass, replace
from typing import Any

from tabulate import tabulate

from d2trace.evaluation.coco_ap import Measurement
from d2trace.evaluation.tasks import TASKS
from d2trace.evaluation.truth import Truth
from d2trace.manifest import Manifest
from d2trace.models.shortcuts import Shortcuts
from d2trace.origins import without_paths
from d2trace.workflows.report import of_measurement
from d2trace.workflows.report.content import (
    EXPORT,
    ORIGINAL,
    Picture,
    Report,
    Table,
    counted,
    figure,
)
from d2trace.workflows.tuning.candidates import Candidate, CandidateRunner
from d2trace.workflows.tuning.losses import Loss, subject_of

_HEADERS = ["", "objects", "as trained", "lost", "95% interval"]


@dataclass
class Row:
    """`speed` is against eager as trained: an export's is from the race. `loss` is None for one
    that did not run. `refusal` says why it cannot win."""

    candidate: Candidate
    loss: Loss | None = None
    speed: float = 0.0
    refusal: str = ""

    @property
    def outcome(self) -> str:
        if self.loss is None:
            return self.refusal
        verb = "gains" if self.loss.lost < 0 else "loses"
        change = f"{verb} {abs(self.loss.lost):.2f} +- {self.loss.error:.2f} points"
        return change + f", {self.refusal}" * bool(self.refusal)


def summary(tuning: dict[str, Any]) -> str:
    """From the manifest's `tuning`."""
    return (
        f"{tuning['choice']}: {tuning['speed']:.2f}x eager, on {tuning['threads']} threads\n\n"
        + "This is the exact model: no faster candidate passed within the budget.\n\n"
        * tuning.get("exact", False)
        + f"{_held_out(tuning)}\n\n"
        + tabulate(_losses(tuning), _HEADERS, "plain", disable_numparse=True)
    )


def _held_out(tuning: dict[str, Any]) -> str:
    count, truth = tuning["held_out_images"], tuning["truth"]
    return f"On {count} images that the search did not use, against {truth}:"


def _losses(tuning: dict[str, Any], overall_only: bool = False) -> list[list[str]]:
    return [
        [TASKS[task].title, " ".join(subject_of(metric).split())]
        + [figure(loss["before"]), figure(loss["lost"])]
        + [f"{figure(loss['low'])} to {figure(loss['high'])}"]
        for task, losses in tuning["held_out_loss"].items()
        for metric, loss in losses.items()
        if not (overall_only and "-" in metric)
    ]


def add_winner(
    report: Report, manifest: Manifest, winner: Row, runner: CandidateRunner, truth: Truth
) -> None:
    tuning = manifest.tuning or {}
    report.manifests, report.outcome = {report.name: manifest}, _verdict(report.name, tuning)
    truth = replace(truth, files={id_: truth.files[id_] for id_ in runner.data.held_out})
    candidates = {EXPORT: winner.candidate, ORIGINAL: Candidate(Shortcuts())}
    results = {
        name: runner.run(one, runner.data.held_out).results for name, one in candidates.items()
    }
    measured = Measurement(truth, runner.data.read, results, {})
    report.pictures = of_measurement.pictures(measured)
    report.accuracy = [_held_out(tuning), Table(_HEADERS, _losses(tuning, True), 2)]
    report.accuracy += of_measurement.accuracy(measured, manifest.thresholds)
    report.speed = [
        f"It ran {tuning['speed']:.1f} times as fast as the original, with "
        f"{counted(tuning['threads'], 'thread')}, timed in turns on the machine of the search."
    ]


def _verdict(name: str, tuning: dict[str, Any]) -> str:
    start = f"The export “{name}” runs {tuning['speed']:.1f} times as fast as the original"
    if tuning["exact"]:
        return f"{start} and is exact: nothing faster kept the budget of {tuning['max_ap_loss']:g}."
    losses = {TASKS[task]: by_metric for task, by_metric in tuning["held_out_loss"].items()}
    lost, title = max((by[task.metric]["lost"], task.title) for task, by in losses.items())
    return (
        f"{start} and {'gains' if lost < 0 else 'loses'} {abs(lost):.1f} points of {title} on "
        f"{tuning['held_out_images']} held-out images; its budget was {tuning['max_ap_loss']:g}."
    )


def add_candidates(report: Report, rows: list[Row], winner: Row, tuning: dict[str, Any]) -> None:
    def table(title: str, exported: bool) -> Table:
        lines = [
            [str(row.candidate), "chosen" if row is winner else without_paths(row.refusal)]
            + [figure(row.speed or None, 2, "×" * bool(row.speed))]
            + [f"{figure(row.loss.lost, 2)} ± {row.loss.error:.2f}" if row.loss else figure(None)]
            for row in rows
            if bool(row.candidate.format) == exported
        ]
        return Table([title, "outcome", "speed", "points lost"], lines, 2)

    report.candidates = [
        f"Losses are on the {tuning['searched_images']} images of the search, or on a third of "
        "them where that settled it, with their standard errors. Files were timed in turns, and "
        "settings one after another, in detectron2. A file too slow to win may have no loss.",
        Picture("Speed against loss", _chart(rows, winner, tuning["max_ap_loss"]), "png"),
        table("file", True),
        table("settings", False),
    ]


def _chart(rows: list[Row], winner: Row, budget: float) -> bytes:
    from matplotlib.figure import Figure  # detectron2 depends on it

    axes = Figure(figsize=(5.5, 3.6), layout="tight").subplots()
    measured = [(row, row.loss) for row in rows if row.loss and row.speed]
    for exported, label, colour in ((False, "settings", "0.6"), (True, "files", "C0")):
        points = [
            (row.speed, loss.lost, loss.error)
            for row, loss in measured
            if bool(row.candidate.format) == exported
        ]
        if points:
            axes.errorbar(*zip(*points), fmt="o", color=colour, label=label)
    (loss,) = (loss for row, loss in measured if row is winner)
    axes.plot(winner.speed, loss.lost, "*", color="C3", markersize=16, zorder=3, label="chosen")
    axes.axhline(budget, linestyle="--", color="0.3", label="budget")
    axes.set(xlabel="times as fast as the original", ylabel="points lost")
    axes.legend()
    axes.figure.savefig(file := io.BytesIO(), format="png", dpi=150)
    return file.getvalue()
