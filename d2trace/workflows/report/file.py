"""Writes a report as one page, also where the command has failed."""

import base64
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from textwrap import dedent

from d2trace import __version__
from d2trace.errors import InputError, TraceError, VerificationError, naming_full_disk, tell
from d2trace.origins import without_paths
from d2trace.publish import check_replaceable, note_written, whole_file
from d2trace.runtime.bulk.authorship import is_empty
from d2trace.workflows.report import words
from d2trace.workflows.report.content import Block, Report
from d2trace.workflows.report.pictures import worth_showing

Destination = str | os.PathLike[str] | Report | None  # a `Report` is one that a caller will write


@contextmanager
def reporting(
    destination: Destination, *artifacts: str | os.PathLike[str]
) -> Iterator[Report | None]:
    """The report to fill, if one is wanted. A place that cannot take it is refused at once."""
    if destination is None or isinstance(destination, Report):
        yield destination
        return
    file = Path(destination).expanduser().absolute()
    _check_place(file, [Path(folder).expanduser() for folder in artifacts])
    report = Report(os.path.basename(os.path.abspath(os.path.expanduser(artifacts[0]))))
    try:
        yield report
    except (TraceError, VerificationError) as error:
        report.error = error
        try:
            _write(report, file)
            tell(f"the report shows what went wrong: {destination}")
        except (InputError, OSError) as second:  # the first error matters more
            tell(f"there is no report: {second}")
        raise
    _write(report, file)


def _check_place(file: Path, artifacts: list[Path]) -> None:
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report is a web page, and {file.name} is not\n  Name it FILE.html.")
    for folder in map(Path.resolve, artifacts):
        if file.parent.resolve().is_relative_to(folder):
            raise InputError(
                f"the report holds your pictures, and would go wherever the artifact {folder} "
                f"goes\n  Write it outside that folder, such as to {folder}.html"
            )
    place = next(filter(os.path.lexists, file.parents))
    if not (place.is_dir() and os.access(place, os.W_OK | os.X_OK)):
        raise InputError(f"cannot write the report in {place}\n  Give --report another place.")
    _check_ours(file)


def _check_ours(file: Path) -> None:
    if not is_empty(file):
        check_replaceable(file)


def _write(report: Report, file: Path) -> None:
    page = render(report)
    _check_ours(file)  # again, as a run is long
    with naming_full_disk(file), whole_file(file) as draft:
        draft.write_text(page, "utf-8", "replace")  # a file's name need not be UTF-8
        note_written(draft)


def render(report: Report) -> str:
    import jinja2

    made: list[Block] = [words.facts(*one) for one in report.manifests.items()]
    checked: list[Block] = []
    for name, manifest in report.manifests.items():
        checked += [f"{name}:"] * (len(report.manifests) > 1)
        checked += words.checks(manifest, report.verification)
    sections = {
        "What was exported": made,
        "The images that differ most": worth_showing(report.pictures),
        "What was checked": checked,
        "Accuracy": report.accuracy,
        "Speed": report.speed,
        "What else was tried": report.candidates,
    }
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["base64"] = lambda content: base64.b64encode(content).decode()
    pages.filters["kind"] = lambda block: type(block).__name__
    kind, verdict, details = words.verdict(report)
    return pages.get_template("page.html").render(
        name=report.name,
        kind=kind,
        verdict=verdict,
        details=details,
        error=report.error and without_paths(dedent(str(report.error).strip().partition("\n")[2])),
        sections={title: blocks for title, blocks in sections.items() if blocks},
        footer=f"d2trace {__version__}, {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
    )
