"""The formats and precisions that the best shortcuts are exported in, and their race."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from d2trace.formats import get_format
from d2trace.models.shortcuts import Shortcuts
from d2trace.settings import ExportSettings
from d2trace.workflows.bench import runners
from d2trace.workflows.bench.timing import Contender, race
from d2trace.workflows.tuning.candidates import Candidate, CandidateRunner
from d2trace.workflows.tuning.report import Row

# What `d2trace trace --format onnx` gives. It always runs, so the winner is never slower.
PLAIN = Candidate(Shortcuts(), "onnx")
# The likeliest winners first, in case time runs out.
_ROUTES = (
    ("onnx", "fp32"),
    ("openvino", "int8"),
    ("openvino", "fp32"),
    ("openvino", "bf16"),
    ("onnx", "int8"),
    ("graphmodule", "bf16"),
    ("openvino", "mixed"),
    ("onnx", "mixed"),
)
# Slow to export, and for CPUs on which int8 gains little. OpenVINO's bf16 also loses less.
_BEATEN_BY_BF16 = (("graphmodule", "bf16"), ("openvino", "mixed"), ("onnx", "mixed"))
_ROUNDS, _TOO_SLOW = 5, 3


def finalists(shortcuts: Shortcuts, formats: list[str], precisions: list[str]) -> list[Candidate]:
    """Those of the `formats` and `precisions` that this machine can run; an empty list is all."""

    def is_offered(name: str, precision: str) -> bool:
        calibrate = "." if precision in ("int8", "mixed") else None
        needs = get_format(name).needs(
            ExportSettings(format=name, precision=precision, calibrate=calibrate)
        )
        wanted = name in (formats or [name]) and precision in (precisions or [precision])
        return wanted and all(map(find_spec, needs)) and (precision != "bf16" or _has_bf16())

    for name in formats:
        get_format(name).check(ExportSettings(format=name))
    routes = [*_ROUTES, *((name, "fp32") for name in formats if (name, "fp32") not in _ROUTES)]
    offered = [route for route in routes if is_offered(*route)]
    if ("openvino", "bf16") in offered and not (formats or precisions):
        offered = [route for route in offered if route not in _BEATEN_BY_BF16]
    return [Candidate(shortcuts, *route) for route in offered]


def exact_ones(formats: list[str]) -> list[Candidate]:
    """The model as trained, in the formats to fall back on."""
    return [Candidate(Shortcuts(), name) for name in formats or ("onnx", "graphmodule")]


def _has_bf16() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "bf16" in description.read_text()


def time_in_turns(rows: list[Row], runner: CandidateRunner, say: Callable[[str], None]) -> None:
    """Sets the speed of each row, on the searched image that has the median number of results."""
    baseline = runner.run(Candidate(Shortcuts()), runner.data.searched).results
    ids = sorted(
        runner.data.searched, key=lambda id_: sum(one["image_id"] == id_ for one in baseline)
    )
    ((_, _, image),) = runner.data.truth.pictures(runner.data.read, [ids[len(ids) // 2]])
    entries: dict[str, Contender] = {
        str(row.candidate): partial(
            runners.artifact,
            os.fspath(runner.exported(row.candidate, to_time=True)),
            trust_code=True,
        )
        for row in rows
    }
    # Eager takes its turns in this process: not every model can be sent to another.
    eager = runners.eager(lambda: runner.reference(Shortcuts()), runner.threads)
    results = race(entries, image, runner.threads, _ROUNDS, say, {"eager": eager}, _TOO_SLOW)
    for row in rows:
        result = results[str(row.candidate)]
        row.refusal = row.refusal or result.error or ""
        row.speed = 0.0 if result.error else results["eager"].median / result.median
