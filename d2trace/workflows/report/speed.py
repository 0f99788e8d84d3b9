"""The report's table of times."""

import statistics

from d2trace.workflows.report.content import ORIGINAL, Report, Table, counted, figure


def add_speed(
    report: Report, seconds: dict[str, list[float]], runs: str, threads: int | None
) -> None:
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    rows = [
        [name, figure(median * 1e3, 0), figure(1 / median)]
        + ([figure(medians[ORIGINAL] / median, unit="×")] if ORIGINAL in medians else [])
        for name, median in medians.items()
    ]
    headers = ["", "ms for an image", "images a second", "speed"][: len(rows[0])]
    how = f", with {counted(threads, 'thread')}" if threads else ""
    if ORIGINAL in medians and len(medians) == 2:
        (ours,) = (median for name, median in medians.items() if name != ORIGINAL)
        report.speed_in_words = (
            f"It ran {medians[ORIGINAL] / ours:.1f} times as fast as {ORIGINAL}."
        )
    report.speed = [
        Table(headers, rows, 1),
        f"The median of {runs}{how}, on the machine that wrote this report and beside whatever "
        "else ran there. For a careful figure, run d2trace bench where the model will run.",
    ]
