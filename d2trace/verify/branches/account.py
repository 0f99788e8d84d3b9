"""Keeps account of the sides of branches on data: each must have been compared with eager."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from d2trace.errors import VerificationError
from d2trace.manifest import Manifest, Side, Test

Branches = Sequence[dict[str, Any]]
# These results count as sides of no branch, so that one twin can reach both kinds.
NO_DETECTIONS, NO_SEGMENTS, ONE_DETECTION = (-1, False), (-2, False), (-3, False)
_RESULTS = {
    NO_DETECTIONS: "without detections",
    NO_SEGMENTS: "without segments",
    ONE_DETECTION: "with exactly one detection",
}
_OUTCOMES = {"checked": (), "and": (True,), "or": (True,)}  # the other side raises, or has no code
_NOT_REACHED = "no image got there"


class Seen(NamedTuple):
    """Of one eager run."""

    sides: frozenset[Side]
    has_result: bool


def test_of(branch: dict[str, Any]) -> Test:
    return branch["file"], *branch["test"]


def required(branches: Branches) -> set[Side]:
    """The sides that the graph does not hold as written, so that eager must take them."""
    marked = [(n, one["must_take"]) for n, one in enumerate(branches) if "must_take" in one]
    return {(number, word == "true") for number, word in marked}


def is_for_no_rows(branches: Branches, side: Side) -> bool:
    if side[0] < 0 or side in required(branches):
        return side != ONE_DETECTION
    return branches[side[0]].get("empty_side") == str(side[1]).lower()


def untaken(branches: Branches, runs: Iterable[Seen], with_a_result: bool = False) -> set[Side]:
    """A side on the way to an empty result may have left nothing to compare."""
    sides = {
        (number, outcome)
        for number, branch in enumerate(branches)
        for outcome in _OUTCOMES.get(branch["handling"], (True, False))
        if outcome or branch["handling"] != "loop" or "empty_side" in branch
    }
    for seen in runs:
        counts = seen.has_result or not with_a_result
        sides -= {side for side in seen.sides if counts or is_for_no_rows(branches, side)}
    return sides


def described(branches: Branches, side: Side) -> str:
    if side[0] < 0:
        return f"a result {_RESULTS[side]}"
    branch, word = branches[side[0]], str(side[1]).lower()
    place = f"`{branch['code']}` at {branch['file']}:{branch['line']}"
    if branch["handling"] in ("and", "or"):
        return f"{place}, after the `{branch['handling']}`"
    if branch["handling"] == "loop":
        return f"{place}, with {_rounds(branch, side)}"
    return f"{place}, where it is {word}"


def _rounds(branch: dict[str, Any], side: Side) -> str:
    return ("no round", "a round", "several rounds")[branch["rounds"] * side[1]]


def proven_at_export(manifest: Manifest, sides: Collection[Side]) -> dict[Side, str]:
    """For a later check, which makes no twins. A report of format 1 may list a side as a gap."""
    if manifest.verification is None:
        return {}
    gaps = manifest.verification.get("not_covered", ())
    if "forced" not in manifest.verification:  # its release did not try for exactly one
        sides = {*sides} - {ONE_DETECTION}
    texts = {side: described(manifest.branches, side) for side in sides}
    return {
        side: "at export"
        for side, text in texts.items()
        if not {f"{text}: {_NOT_REACHED}", f"{text}: no image gave one"} & {*gaps}
    }


def account(branches: Branches, missing: set[Side], proven: dict[Side, str]) -> dict[str, Any]:
    """For the report. Raises if a side of a branch is `missing`, and was not `proven` otherwise."""
    for side in sorted(missing - proven.keys()):
        if side[0] >= 0:
            raise VerificationError(refusal(branches, side))
    return {
        "forced": [f"{described(branches, side)}: {proven[side]}" for side in sorted(proven)],
        "not_covered": [
            f"{described(branches, side)}: no image gave one"
            for side in sorted(missing - proven.keys())
        ],
    }


def refusal(branches: Branches, side: Side) -> str:
    branch, word = branches[side[0]], str(side[1]).lower()
    place = f"  {branch['file']}:{branch['line']}\n    {branch['code']}"
    if side in required(branches):
        return (
            "the export is right only if the code after this branch does the same for no rows "
            f"as for an empty result, and no image made its test {word}\n{place}\n"
            "  Pass --sample-image with a picture in which nothing passes that test."
        )
    what = f"made this test {word}"
    if branch["handling"] in ("and", "or"):
        what = f"got past this `{branch['handling']}`"
    elif branch["handling"] == "loop":
        what = f"gave this loop {_rounds(branch, side)}"
    return (
        f"a side of a branch has not been compared with your model: no image {what}, and it "
        f"could not be forced\n{place}\n"
        "  Export with a --sample-image that gets there, or take the side out if none can."
    )


def assumptions(branches: Branches) -> list[str]:
    return [
        f"the graph assumes that the code after `{branch['code']}` ({branch['file']}:"
        f"{branch['line']}) does the same for no rows"
        for branch in branches
        if "must_take" in branch
    ]


def unchecked(branches: Branches) -> list[str]:
    """Notes for a graph that is not verified."""
    return [f"{line}; only verification checks that" for line in assumptions(branches)]
