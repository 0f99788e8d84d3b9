"""Publishes the winner of a selection, with the report."""

import os
import shutil
from dataclasses import asdict, replace

from d2trace.errors import tell
from d2trace.manifest import Manifest
from d2trace.publish import staged
from d2trace.workflows.report.content import Report
from d2trace.workflows.tuning.losses import Losses
from d2trace.workflows.tuning.report import Row, add_candidates, add_winner
from d2trace.workflows.tuning.selection import Selection


def publish(
    selection: Selection,
    winner: Row,
    losses: Losses,
    output: str | os.PathLike[str],
    report: Report | None,
) -> Manifest:
    """`losses` are the winner's on the held-out images."""
    runner, candidate = selection.runner, winner.candidate
    manifest = Manifest.read(folder := runner.exported(candidate))
    tuning = {
        "choice": str(candidate),
        "exact": candidate.is_exact,
        "speed": winner.speed,
        "threads": runner.threads,
        "max_ap_loss": selection.budget,
        "truth": selection.truth,
        "searched_images": len(selection.searched.ids),
        "held_out_images": len(selection.held_out.ids),
        "held_out_loss": {
            task: {metric: loss._asdict() for metric, loss in by_metric.items()}
            for task, by_metric in losses.items()
        },
    }
    source = {**manifest.source, **runner.info.source, "shortcuts": asdict(candidate.shortcuts)}
    source["live"] = bool(runner.info.source.get("live"))
    manifest = replace(manifest, source=source, tuning=tuning)
    with staged(output, manifest.checksums) as staging:
        for name in manifest.checksums:
            shutil.copyfile(folder / name, staging / name)
        manifest.write(staging)
    if report:
        add_winner(report, manifest, winner, runner, selection.held_out.truth)
        add_candidates(report, list(selection.rows.values()), winner, tuning)
    runner.drop_exports()
    if candidate.is_exact:
        tell("no faster candidate passed within the budget, so the exact model is published")
    return manifest
