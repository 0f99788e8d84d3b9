"""What a search found, as Markdown tables and as a chart."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from d2trace.tuning.losses import Loss
from d2trace.tuning.workshop import Candidate


@dataclass
class Row:
    """`speed` is against eager as trained: from the race if `raced`, else from the screening."""

    candidate: Candidate
    loss: Loss
    fits: bool
    speed: float = 0.0
    raced: bool = False
    refusal: str = ""

    @property
    def outcome(self) -> str:
        verb = "gains" if self.loss.lost < 0 else "loses"
        change = f"{verb} {abs(self.loss.lost):.2f} +- {self.loss.error:.2f} AP"
        return change + ", over budget" * (not self.fits)


def summary(tuning: dict[str, Any]) -> str:
    """From the manifest's `tuning`."""
    rows = [
        [
            task,
            _text(metric.removeprefix("AP").removeprefix("-") or "all"),
            loss["before"],
            loss["lost"],
        ]
        + [f"{loss['low']:.1f} to {loss['high']:.1f}"]
        for task, losses in tuning["held_out_loss"].items()
        for metric, loss in losses.items()
    ]
    headers = ["task", "class", "AP as trained", "AP lost", "95% interval"]
    return (
        f"{tuning['choice']}: {tuning['speed']:.2f}x eager, on {tuning['threads']} threads\n\n"
        f"On {tuning['held_out_images']} images that the search did not use, against "
        f"{tuning['truth']}:\n\n"
        + tabulate(rows, headers, "github", floatfmt=".1f", disable_numparse=[1])
    )


def write_report(folder: Path, tuning: dict[str, Any], rows: list[Row], winner: Row) -> None:
    def verdict(row: Row) -> str:
        return "chosen" if row is winner else _text(row.refusal) or "over budget" * (not row.fits)

    def table(raced: bool) -> str:
        lines = [
            [str(row.candidate), row.speed, row.loss.lost, row.loss.error, verdict(row)]
            for row in rows
            if row.raced == raced
        ]
        headers = ["candidate", "speed", "AP lost", "standard error", ""]
        return tabulate(lines, headers, "github", floatfmt=".2f")

    searched = f"the {tuning['searched_images']} images of the search"
    sections = [
        f"# Tuning\n\n{summary(tuning)}\n\n![Speed against AP](chart.png)",
        f"## Finalists\n\nTimed in turns. AP is on {searched}.\n\n{table(True)}",
        f"## Screening\n\nIn eager detectron2, timed one after another.\n\n{table(False)}",
    ]
    (folder / "report.md").write_text("\n\n".join(sections) + "\n", "utf-8")
    _chart(folder / "chart.png", rows, winner, tuning["max_ap_loss"])


def _text(words: str) -> str:
    """Keeps a class name or a message from being read as Markdown."""
    return "".join("\\" * (sign in "\\`*_[]<>|&") + sign for sign in " ".join(words.split()))


def _chart(file: Path, rows: list[Row], winner: Row, budget: float) -> None:
    from matplotlib.figure import Figure  # detectron2 depends on it

    axes = Figure(figsize=(8, 5), layout="tight").subplots()
    for raced, label, colour in ((False, "screened in eager", "0.6"), (True, "exported", "C0")):
        if chosen := [row for row in rows if row.raced == raced and row.speed]:
            speeds, aps, errors = zip(
                *((r.speed, r.loss.before - r.loss.lost, r.loss.error) for r in chosen)
            )
            axes.errorbar(speeds, aps, errors, fmt="o", color=colour, label=label)
    best = winner.loss.before - winner.loss.lost
    axes.plot(
        winner.speed, best, "*", color="C3", markersize=18, zorder=3, label=str(winner.candidate)
    )
    axes.axhline(winner.loss.before - budget, linestyle="--", color="0.3", label="budget")
    axes.set(xlabel="speed, against eager as trained", ylabel="AP on the images of the search")
    axes.legend()
    axes.figure.savefig(file, dpi=100)
