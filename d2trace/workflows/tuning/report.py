"""What a search found, as Markdown tables and as a chart."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from d2trace.errors import InputError
from d2trace.origins import without_paths
from d2trace.publish import sha256
from d2trace.workflows.tuning.candidates import Candidate
from d2trace.workflows.tuning.losses import Loss, subject_of

_REPORT, _CHART, _RECORD = "report.md", "chart.png", ".d2trace-written.json"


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
        change = f"{verb} {abs(self.loss.lost):.2f} +- {self.loss.error:.2f} AP"
        return change + f", {self.refusal}" * bool(self.refusal)


def check_replaceable(folder: Path) -> None:
    """Raises unless the report in `folder`, if there is one, is just as d2trace wrote it."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(
            f"{folder} is where the report goes, and is no folder\n"
            "  Move it away, or choose another output folder."
        )
    try:
        written = list(json.loads((folder / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        written = []
    for file in (folder / _REPORT, folder / _CHART):
        if os.path.lexists(file) and not (file.is_file() and sha256(file) in written):
            raise InputError(
                f"{file} would be overwritten, and d2trace has no record of writing it as it is\n"
                "  Move it away, or choose another output folder."
            )


def summary(tuning: dict[str, Any]) -> str:
    """From the manifest's `tuning`."""
    rows = [
        [task, _text(subject_of(metric)), loss["before"], loss["lost"]]
        + [f"{loss['low']:.1f} to {loss['high']:.1f}"]
        for task, losses in tuning["held_out_loss"].items()
        for metric, loss in losses.items()
    ]
    headers = ["task", "objects", "AP as trained", "AP lost", "95% interval"]
    return (
        f"{tuning['choice']}: {tuning['speed']:.2f}x eager, on {tuning['threads']} threads\n\n"
        + "This is the exact model: no faster candidate passed within the budget.\n\n"
        * tuning.get("exact", False)
        + f"On {tuning['held_out_images']} images that the search did not use, against "
        f"{tuning['truth']}:\n\n"
        + tabulate(rows, headers, "github", floatfmt=".1f", disable_numparse=[1])
    )


def write_report(folder: Path, tuning: dict[str, Any], rows: list[Row], winner: Row) -> None:
    def table(exported: bool) -> str:
        lines = [
            [
                str(row.candidate),
                *((row.speed, row.loss.lost, row.loss.error) if row.loss else [None] * 3),
                "chosen" if row is winner else _text(without_paths(row.refusal)),
            ]
            for row in rows
            if bool(row.candidate.format) == exported
        ]
        headers = ["candidate", "speed", "AP lost", "standard error", ""]
        return tabulate(lines, headers, "github", floatfmt=".2f")

    searched = f"the {tuning['searched_images']} images of the search"
    sections = [
        f"# Tuning\n\n{summary(tuning)}\n\n![Speed against AP](chart.png)",
        f"## Finalists\n\nTimed in turns. AP is on {searched}.\n\n{table(True)}",
        f"## Screening\n\nIn eager detectron2, timed one after another.\n\n{table(False)}",
    ]
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        report, chart, record = (Path(scratch, name) for name in (_REPORT, _CHART, _RECORD))
        report.write_text("\n\n".join(sections) + "\n", "utf-8")
        _chart(chart, rows, winner, tuning["max_ap_loss"])
        # The record goes first and knows the earlier files too, in case this is cut short.
        known = [report, chart, *filter(Path.exists, (folder / _REPORT, folder / _CHART))]
        record.write_text(json.dumps(list(map(sha256, known))), "ascii")
        for file in (record, report, chart):
            file.replace(folder / file.name)


def _text(words: str) -> str:
    """Keeps a class name or a message from being read as Markdown."""
    return "".join("\\" * (sign in "\\`*_[]<>|&") + sign for sign in " ".join(words.split()))


def _chart(file: Path, rows: list[Row], winner: Row, budget: float) -> None:
    from matplotlib.figure import Figure  # detectron2 depends on it

    axes = Figure(figsize=(8, 5), layout="tight").subplots()
    measured = [(row, row.loss) for row in rows if row.loss and row.speed]
    for exported, label, colour in ((False, "screened in eager", "0.6"), (True, "exported", "C0")):
        points = [
            (row.speed, loss.before - loss.lost, loss.error)
            for row, loss in measured
            if bool(row.candidate.format) == exported
        ]
        if points:
            axes.errorbar(*zip(*points), fmt="o", color=colour, label=label)
    (loss,) = (loss for row, loss in measured if row is winner)
    star = {"color": "C3", "markersize": 18, "zorder": 3, "label": str(winner.candidate)}
    axes.plot(winner.speed, loss.before - loss.lost, "*", **star)  # type: ignore[arg-type]
    axes.axhline(loss.before - budget, linestyle="--", color="0.3", label="budget")
    axes.set(xlabel="speed, against eager as trained", ylabel="AP on the images of the search")
    axes.legend()
    axes.figure.savefig(file, dpi=100)
