"""Operators that mark branches and loops in a flat graph. They never reach a file.

    side(test, [], n, True)  ...  side(_, [], n, False)  ...      the model's code for each side
    side(_, [], n, True)  ...  side(_, results, n, False)  ...    what makes the results alike
    join(_, results, n)

    state = enter(first, n)  ...  last = repeat(state[0], onward, n)      one round of a loop
    state = enter(first, n)  ...  discard(state[0])                       a trial of one

A loop's state starts with whether there is a further round, and that round's number.
Their shape rules open and close each side's facts, so that these also hold in a second trace.
"""

from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor

from d2trace.tracing.torch_private import constrain_range_for_size
from d2trace.tracing.torch_private.shape_env import Assumption

_library = torch.library.Library("d2trace", "FRAGMENT")
_library.define("side(Tensor previous, Tensor[] results, int branch, bool outcome) -> Tensor")
_library.define("join(Tensor previous, Tensor[] results, int branch) -> Tensor[]")
_library.define("enter(Tensor[] state, int loop) -> Tensor[]")
_library.define("repeat(Tensor entered, Tensor[] state, int loop) -> Tensor[]")
_library.define("discard(Tensor entered) -> Tensor")
SIDE, JOIN = torch.ops.d2trace.side.default, torch.ops.d2trace.join.default
ENTER, REPEAT = torch.ops.d2trace.enter.default, torch.ops.d2trace.repeat.default
DISCARD = torch.ops.d2trace.discard.default
MARKERS = (SIDE, JOIN, ENTER, REPEAT, DISCARD)


def _never_run(*_args: Any) -> Any:
    raise RuntimeError("a graph with branches or loops runs only after `finishing.finish`")


for _marker in MARKERS:
    _library.impl(_marker, _never_run, "CompositeExplicitAutograd")
    torch.fx.node.has_side_effect(_marker)


@dataclass(frozen=True, eq=False)
class EitherSize:
    """A size that depends on the side, or on the round."""

    low: int
    high: int | None


@dataclass
class Branch:
    """Or a loop: its body is a side on which there is a round, and its state is the results."""

    where: str  # for error messages
    fact: Any  # the test, if it is about sizes
    shapes: list[list[Any]] = field(default_factory=list)  # of results: expressions, or the above
    assumption: Assumption | None = None
    places: tuple[Any, ...] = ()  # of a round: its number from the start, and from the end

    def enter(self, sizes: Any, outcome: bool) -> None:
        self.leave()
        fact = self.fact if outcome or self.fact is None else sympy.Not(self.fact).to_nnf()
        self.assumption = Assumption(sizes, fact)

    def leave(self) -> None:
        if self.assumption is not None:
            self.assumption.close()
        self.assumption = None


def branches_of(sizes: Any) -> list[Branch]:
    return vars(sizes).setdefault("d2trace_branches", [])


def side_rule(previous: Any, _results: Any, number: int, outcome: bool) -> Tensor:
    sizes = previous.fake_mode.shape_env
    branches_of(sizes)[number].enter(sizes, outcome)
    return previous.new_empty(())


def join_rule(previous: Any, results: list[Tensor], number: int) -> list[Tensor]:
    sizes = previous.fake_mode.shape_env
    (branch := branches_of(sizes)[number]).leave()
    return _planned(sizes, branch, results)


def enter_rule(state: list[Any], number: int) -> list[Tensor]:
    sizes = state[0].fake_mode.shape_env
    (loop := branches_of(sizes)[number]).enter(sizes, True)
    return _planned(sizes, loop, state)


def _planned(sizes: Any, branch: Branch, results: list[Tensor]) -> list[Tensor]:
    made: dict[EitherSize, Any] = {}

    def size_for(planned: Any) -> Any:
        if not isinstance(planned, EitherSize):
            return (
                int(planned) if planned.is_number else sizes.create_symintnode(planned, hint=None)
            )
        if planned not in made:
            made[planned] = sizes.create_unbacked_symint()
            # Without an upper bound, the ONNX exporter overflows.
            most = max(2**31 - 1 if planned.high is None else planned.high, 3)
            constrain_range_for_size(made[planned], min=planned.low, max=most)
        return made[planned]

    # Not `new_empty`: the tracer would compute that of a constant, and take it for the value.
    return [
        torch.empty([size_for(size) for size in shape], dtype=result.dtype, device=result.device)
        for result, shape in zip(results, branch.shapes)
    ]
