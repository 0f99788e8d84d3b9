"""One program for each seed, and the smallest one that fails as it does.

Each has a Hypothesis run of its own. In one long run most programs would be slight variations of
others, and an export is too slow to spend on those.
"""

import ast
import itertools
from contextlib import suppress

import hypothesis
from hypothesis import HealthCheck, Phase

from tests.capture.own_code.generated.check import check, survey
from tests.capture.own_code.generated.grammar import programs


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


def _is_valid(source):
    try:
        survey(source)
    except Exception:
        return False
    return True


def _pruned(source):
    """The valid programs that lack one statement of `source`, or one `if`; the shortest first."""
    tree, found = ast.parse(source), set()
    for node in list(ast.walk(tree)):
        for name in ("body", "orelse", "finalbody"):
            block = getattr(node, name, None)
            for n, one in enumerate(block if isinstance(block, list) else ()):
                inner = [one.body] if isinstance(one, ast.If | ast.For | ast.Try) else []
                for kept in ([], *inner):
                    setattr(node, name, [*block[:n], *kept, *block[n + 1 :]] or [ast.Pass()])
                    found.add(ast.unparse(tree) + "\n")
                setattr(node, name, block)
    return filter(_is_valid, sorted(found - {source}, key=lambda one: (len(one), one)))


def shrunk(seed, outcome, format, exports=80):
    """The source and outcome of the smallest program found, within that many exports.

    Hypothesis makes expressions and variables simpler. It is slow to drop a statement, since that
    changes what later draws mean, so most of the exports go to doing that in the source.
    """
    smallest = program(seed)
    known, tries = {smallest: outcome}, itertools.count()

    def fails(source, limit):
        nonlocal smallest
        if len(known) > limit:
            raise _Spent
        if source not in known and len(source) < len(smallest):
            known[source] = check(source, format)
        if source not in known or known[source].kind != outcome.kind:
            return False
        smallest = min(smallest, source, key=len)
        return True

    def visit(source):
        if next(tries) > 10 * exports:  # most need no export
            raise _Spent
        if fails(source, exports // 3):
            raise _Fails

    with suppress(_Fails, _Spent):
        _run(seed, visit)
    with suppress(_Spent):
        while any(len(one) < len(smallest) and fails(one, exports) for one in _pruned(smallest)):
            pass
    return smallest, known[smallest]
