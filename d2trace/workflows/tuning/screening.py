"""Eager for the search, which runs it on every image for every candidate: the same, sooner."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from d2trace.models.shortcuts import Shortcuts
from d2trace.runtime.detections import Detections
from d2trace.symbolic.swap import speed_up_inference
from d2trace.tracing.state import tensors_in
from d2trace.verify.detector.reference import Reference
from d2trace.verify.judges.matching import match


def sped_up(reference: Reference) -> Reference:
    speed_up_inference(reference.model)
    return reference


def finds_the_same_sped_up(reference: Reference, image: np.ndarray) -> bool:
    """Within the limits of verification."""
    try:
        expected = reference(image)
        found = sped_up(reference)(image)
        return len(match(expected, found, []).pairs) == len(expected) == len(found) > 0
    except Exception:  # whatever a user's layers raise; plain eager then runs, or says why not
        return False


class _Remembered:
    """A module's forward, which is not run again for the input that it had last."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward, self._given = forward, list[torch.Tensor]()
        self._seconds = self.saved_seconds = 0.0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = list(tensors_in(args))
        if kwargs or len(args) != 1 or not given:
            return self._forward(*args, **kwargs)
        if len(given) == len(self._given) and all(map(torch.equal, given, self._given)):
            self.saved_seconds += self._seconds
        else:
            given, started = [one.clone() for one in given], time.perf_counter()
            self._result = self._forward(*args)
            self._given, self._seconds = given, time.perf_counter() - started
        return copy.deepcopy(self._result)  # its reader may write to it


class FewerProposals:
    """Runs `reference` as it is, and then with each of the falling `counts` of proposals.

    The backbone and the RPN's head, which take most of the time, run once for all of them.
    """

    def __init__(self, reference: Reference, counts: Sequence[int]) -> None:
        self._reference, self._counts = reference, counts
        self._rpn: Any = reference.model.proposal_generator
        self._limits = dict(self._rpn.pre_nms_topk), dict(self._rpn.post_nms_topk)
        self._shared = []
        for name, module in reference.model.named_modules():
            if name in ("backbone", "proposal_generator.rpn_head"):
                vars(module)["forward"] = remembered = _Remembered(module.forward)
                self._shared.append(remembered)

    def __call__(self, image: np.ndarray) -> Iterator[tuple[Detections, float]]:
        """Each result, with the seconds that it would take alone."""
        self._rpn.pre_nms_topk, self._rpn.post_nms_topk = map(dict, self._limits)
        for count in (None, *self._counts):
            Shortcuts(proposals=count).change(self._reference.model)
            started = self._clock()
            yield self._reference(image), self._clock() - started

    def _clock(self) -> float:
        return time.perf_counter() + sum(one.saved_seconds for one in self._shared)
