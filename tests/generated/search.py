"""One program for each seed, and the smallest one that fails as it does.

Each has a Hypothesis run of its own. In one long run most programs would be slight variations of
others, and an export is too slow to spend on those.
"""

import itertools
from contextlib import suppress

import hypothesis
from hypothesis import HealthCheck, Phase

from tests.generated.check import check
from tests.generated.grammar import programs


class _Fails(Exception):
    pass


class _Spent(BaseException):
    """Stops Hypothesis, which would take an `Exception` for another failure."""


def _run(seed, visit):
    # Hypothesis tries the simplest program first, and then a random one.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=2,
        phases=[Phase.generate, Phase.shrink],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(programs())
    def run(source):
        visit(source)

    run()


def program(seed):
    drawn = []
    _run(seed, drawn.append)
    return drawn[-1]


def shrunk(seed, outcome, format, exports=80):
    """The source and outcome of the smallest program found, within that many exports."""
    smallest = program(seed)
    known, tries = {smallest: outcome}, itertools.count()

    def visit(source):
        nonlocal smallest
        if len(known) > exports or next(tries) > 20 * exports:  # most tries need no export
            raise _Spent
        if source not in known and len(source) < len(smallest):
            known[source] = check(source, format)
        if source in known and known[source].kind == outcome.kind:
            smallest = min(smallest, source, key=len)
            raise _Fails

    with suppress(_Fails, _Spent):
        _run(seed, visit)
    return smallest, known[smallest]
