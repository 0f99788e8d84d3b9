"""Holds a part's artifact to the eager part. It reads results with code of its own."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from d2trace.capture.own_code.noise import SEED
from d2trace.capture.own_code.watch import sides_taken
from d2trace.capture.part.arguments import Call, is_per_image, tensors_of
from d2trace.capture.part.axes import has_rows
from d2trace.manifest import Manifest
from d2trace.tracing.torch_private import pytree
from d2trace.verify.branches.account import Seen
from d2trace.verify.branches.stand_ins import sides_in_stand_ins
from d2trace.verify.cases import Jitter
from d2trace.verify.detector.reading import spread
from d2trace.verify.driver import Refused, Suite, Verifier
from d2trace.verify.part.calls import without_rows
from d2trace.verify.part.judge import Arrays, PartJudge, PartResult


@dataclass(frozen=True, eq=False)
class _Case:
    call: Call
    threshold = None
    only_for_its_size = False

    def __str__(self) -> str:
        return self.call.title


class PartSuite(Suite):
    """`untried` are the calls that the part itself refused."""

    reference_name = "the eager part"

    def __init__(
        self, manifest: Manifest, part: nn.Module, calls: Sequence[Call], untried: Sequence[str]
    ) -> None:
        super().__init__(manifest)
        self.eager, self.calls, self.untried = part, list(calls), untried
        if rows := [spec.name for spec in manifest.inputs if has_rows(spec)]:
            self.calls.append(without_rows(calls[-1], rows))

    def choose(self, verifier: Verifier) -> None:
        verifier.not_covered += self.untried
        for call in self.calls:
            verifier.check(_Case(call))
        verifier.judge.report()  # before any twin is made

    def expected(self, case: _Case, jitter: Jitter | None = None) -> PartResult:
        with sides_taken(self.manifest.branches) as sides:
            values = _eager(self.eager, case.call, jitter)
        return PartResult(values, frozenset(sides))

    def found(self, predictor: Any, slots: Sequence[_Case]) -> list[Arrays]:
        given = tensors_of(slots[0].call)
        return [predictor(**{one.name: given[one.name].clone() for one in self.manifest.inputs})]

    def squared(self, case: _Case, side: int) -> tuple[Suite, _Case]:
        """Several maps keep their proportions."""
        maps = {name: one for name, one in tensors_of(case.call).items() if one.ndim == 4}
        tallest = max(one.shape[2] for one in maps.values())

        def square(name: str, value: Any) -> Any:
            if name not in maps or not isinstance(value, Tensor):
                return value
            return F.interpolate(value, side * value.shape[2] // tallest)

        return self, _Case(replace(case.call.mapped(square), title=f"{case} as a square"))

    def seen(self, case: _Case, expected: PartResult, stand_ins: bool = True) -> Seen:
        sides, branches = expected.sides, self.manifest.branches
        if stand_ins:
            sides |= sides_in_stand_ins(branches, self.eager, lambda: self.expected(case).sides)
        return Seen(sides, any(one.size for one in pytree.tree_leaves(expected.values)))

    def is_comparable(self, expected: PartResult) -> bool:
        return not any(np.isnan(one).any() for one in pytree.tree_leaves(expected.values))

    def judge(self, manifest: Manifest, max_loss: float | None) -> PartJudge:
        part = self.eager
        if hasattr(part, "post_nms_topk"):
            return PartJudge({"nms": part.nms_thresh, "max_detections": part.post_nms_topk[False]})
        return PartJudge(
            {name.removeprefix("fixed_"): v for name, v in manifest.thresholds.items()}
        )

    def explain(self, case: _Case, error: Exception, export_fails: Callable[[], bool]) -> NoReturn:
        if str(case) == "no rows" and isinstance(error, ValueError | AssertionError | RuntimeError):
            raise Refused(f"no rows, which the part itself refuses: {error}") from error
        raise error

    def figures(self, checked: Sequence[tuple[Any, int, list[str]]]) -> dict[str, Any]:
        return {"calls": [{"name": str(case), "values": count} for case, count, _ in checked]}


def _eager(part: nn.Module, call: Call, jitter: Jitter | None = None) -> Any:
    """Arrays by name, or a list with those of each image. `jitter` is as for a whole model."""
    call = copy.deepcopy(call)  # heads write into their arguments
    generator = torch.Generator().manual_seed(jitter[0] if jitter else 0)
    for value in call.leaves().values() if jitter else ():
        if jitter and isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            noise = 2 * torch.rand(value.shape, generator=generator) - 1
            value += noise * value.abs().max() * jitter[1] / 255
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(SEED)
        result = call.run(part)
    if isinstance(result, tuple):
        rest = [one for one in result if one is not None and (not isinstance(one, dict) or one)]
        result = rest.pop() if len(rest) == 1 else result
    if not is_per_image(result):
        return _arrays(result if hasattr(result, "items") else {"output": result})
    return [_arrays(one.get_fields() if hasattr(one, "has") else {"boxes": one}) for one in result]


def _arrays(members: Any) -> Arrays:
    arrays: Arrays = {}
    for key, value in members.items():
        spread(str(key), value, arrays)
    return arrays
