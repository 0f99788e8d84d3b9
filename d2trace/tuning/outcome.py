"""Publishes the winner of a contest, with the report."""

import os
import shutil
from dataclasses import asdict, replace

from d2trace.errors import tell
from d2trace.manifest import Manifest
from d2trace.publish import staged
from d2trace.tuning.contest import Contest
from d2trace.tuning.losses import Losses
from d2trace.tuning.report import Row, check_replaceable, write_report


def publish(
    contest: Contest, winner: Row, losses: Losses, output: str | os.PathLike[str]
) -> Manifest:
    """`losses` are the winner's on the held-out images."""
    shop, candidate = contest.shop, winner.candidate
    manifest = Manifest.read(folder := shop.exported(candidate))
    tuning = {
        "choice": str(candidate),
        "exact": candidate.is_exact,
        "speed": winner.speed,
        "threads": shop.threads,
        "max_ap_loss": contest.budget,
        "truth": contest.truth,
        "searched_images": len(contest.searched.ids),
        "held_out_images": len(contest.held_out.ids),
        "held_out_loss": {
            task: {metric: loss._asdict() for metric, loss in by_metric.items()}
            for task, by_metric in losses.items()
        },
    }
    source = {**manifest.source, **shop.info.source, "shortcuts": asdict(candidate.shortcuts)}
    source["live"] = bool(shop.info.source.get("live"))
    manifest = replace(manifest, source=source, tuning=tuning)
    check_replaceable(shop.folder.parent)  # again, as a search is long
    with staged(output, manifest.checksums) as staging:
        for name in manifest.checksums:
            shutil.copyfile(folder / name, staging / name)
        manifest.write(staging)
    write_report(shop.folder.parent, tuning, list(contest.rows.values()), winner)
    shop.drop_exports()
    if candidate.is_exact:
        tell("no faster candidate passed within the budget, so the exact model is published")
    return manifest
