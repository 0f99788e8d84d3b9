"""Cases with other tensors than the examples: the graph must read each, at each of its lengths."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from d2trace.errors import VerificationError
from d2trace.examples import other_values, with_lengths
from d2trace.signature import Signature
from d2trace.verify.cases import Case
from d2trace.verify.driver import Suite
from d2trace.verify.expected import Expected
from d2trace.verify.judges.maps import map_problem
from d2trace.verify.judges.matching import match


def with_other_values(
    suite: Suite, signature: Signature, name: str, cases: Sequence[Case]
) -> tuple[Case, Expected]:
    """One of `cases`, changed so that a graph which held the example would fail it."""
    for case in cases:
        usual, given = suite.expected(case), signature.side_examples(case.image)
        for values in other_values(given[name]):
            other = replace(case, name=f"other values of {name}", inputs=given | {name: values})
            with suppress(Exception):  # the model may refuse made-up values
                expected = suite.expected(other)
                if suite.is_comparable(expected) and _differ(usual, expected, signature):
                    return other, expected
    raise VerificationError(
        f"other values of the input {name!r} change none of the model's results, so nothing "
        "proves that the graph reads it\n"
        "  Pass a --sample-image and an example on which it matters, or leave it out."
    )


def with_other_lengths(signature: Signature, case: Case) -> Iterator[Case]:
    """Each free axis at its least length, and longer than in the example."""
    given = signature.side_examples(case.image)
    for label, (least, usual) in signature.free_axes().items():
        for length in (least, usual + 3):
            changed = {
                spec.name: with_lengths(
                    given[spec.name],
                    [
                        length if a == label else n
                        for a, n in zip(spec.shape, given[spec.name].shape)
                    ],
                )
                for spec in signature.further
                if label in spec.shape
            }
            yield replace(case, name=f"{label} of length {length}", inputs=given | changed)


def _differ(one: Expected, other: Expected, signature: Signature) -> bool:
    if len(one) != len(other):
        return True
    matching = match(one, other, signature.names("detection"))
    return bool(matching.missing or matching.extra or map_problem(one, other, matching))
