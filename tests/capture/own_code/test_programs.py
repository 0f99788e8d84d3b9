"""Generated inference programs are exported right or refused, and most are exported."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

import d2trace
from tests.capture.own_code.generated import check, search
from tests.conftest import parse_onnx_operators_once

PROGRAM = """
from tests.capture.own_code.generated.stub import Stub

class Program(Stub):
    def finish(self, found, height, width):
        if len(found) == 9 and height > 100:
            return found, {}, 0.0
        return found, 0 if width else 1, 0.0
"""


@pytest.mark.parametrize(
    ("format", "seeds"),
    [
        ("graphmodule", range(15)),
        ("onnx", range(30, 35)),
        pytest.param("graphmodule", range(15, 30), marks=pytest.mark.slow),
        pytest.param("onnx", range(35, 40), marks=pytest.mark.slow),
        *(  # in runs of 250, so that the workers share them
            pytest.param(format, range(start, start + 250), marks=pytest.mark.slow)
            for format, first, end in (("graphmodule", 1000, 3000), ("onnx", 3000, 3500))
            for start in range(first, end, 250)
        ),
    ],
)
def test_no_export_is_wrong_and_few_are_refused(format, seeds):
    # In new processes: capture searches the whole heap, which other tests have made large.
    outcomes, spawn = [], multiprocessing.get_context("spawn")
    for first in range(0, len(seeds), 50):
        with ProcessPoolExecutor(1, spawn, parse_onnx_operators_once) as process:
            programs = map(search.program, seeds[first : first + 50])
            outcomes += process.map(partial(check.check, format=format), programs)
    exported = 0
    for seed, outcome in zip(seeds, outcomes):
        if outcome.kind in check.FAULTS:
            source, outcome = search.shrunk(seed, outcome, format)
            pytest.fail(f"seed {seed}: {outcome.kind}\n{source}\n{outcome.message}", pytrace=False)
        exported += outcome.kind == check.RIGHT
    # A short run is allowed its share of bad luck.
    assert exported / len(seeds) >= (0.8 if len(seeds) > 100 else 0.6)


def test_the_inputs_reach_a_rare_side_and_count_one_that_nothing_reaches():
    _, sides, reached = check.survey(PROGRAM.format(1))
    assert (sides, reached) == (6, 5)


def test_a_file_that_differs_on_one_rare_side_is_wrong(monkeypatch, tmp_path):
    export = d2trace.export

    def export_another(_model, *args, **options):
        with check.built(PROGRAM.format(2), tmp_path) as other:
            export(other, *args, **options)

    monkeypatch.setattr(d2trace, "export", export_another)
    outcome = check.check(PROGRAM.format(1))
    assert (outcome.kind, outcome.cause) == (check.WRONG, "whole differs")
    assert check.check(PROGRAM.format(2)).kind == check.RIGHT
