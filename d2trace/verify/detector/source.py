"""A loaded module as the reference: what a converted artifact is compared with."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from d2trace.capture.own_code.noise import SEED
from d2trace.examples import Arrays
from d2trace.runtime.images.large_images import shrinking
from d2trace.signature import COUNT, PROPOSALS, Signature
from d2trace.verify.cases import Jitter
from d2trace.verify.detector.reference import Reference
from d2trace.verify.expected import BOX_LIMIT, Expected
from d2trace.verify.judges.ties import Lean, same_detection

_ANY_LABEL = 2**31  # a graph does not tell how many there are
_FAINT = 0.002  # grey levels
_WITNESSES = [(seed, sign * size) for seed, size in enumerate((0.01, 0.03)) for sign in (1, -1)]


class SourceReference(Reference):
    """`model` is a `capture.module.source.Source`, and `signature` that of its new artifact."""

    name = "its source module"
    signature: Signature

    def __call__(
        self,
        image: np.ndarray,
        proposals: np.ndarray | None = None,
        jitter: Jitter | None = None,
        inputs: Arrays | None = None,
    ) -> Expected:
        given: dict[str, Any] = {PROPOSALS: proposals, **(inputs or {})}
        if isinstance(jitter, Lean):
            jitter = 0, float(np.sign(jitter[1])) * _FAINT
        with torch.no_grad(), torch.random.fork_rng(devices=[]), _Noise(jitter):
            torch.default_generator.manual_seed(SEED)
            result = self.model(image, *(given[one.name] for one in self.model.manifest.inputs[1:]))
        outputs = {name: value.numpy() for name, value in result.items()}
        if COUNT in outputs:
            count = outputs.pop(COUNT).item()
            outputs |= {name: outputs[name][:count] for name in self.signature.names("detection")}
        if "segments" in outputs:  # without the rows of padding
            outputs["segments"] = outputs["segments"][outputs["segments"][:, 0] != 0]
        size, whole = (image.shape[0], image.shape[1]), self.signature.names("image")
        expected = _Witnessed(size, outputs, self.info.labels, whole)
        expected.scale = 1 / shrinking(self.model.manifest, *size)
        expected.network_pixels = round(size[0] * size[1] * expected.scale**2)
        expected.label_count = len(self.info.labels.semantic_names) or _ANY_LABEL
        threshold = getattr(self.model, "test_score_thresh", None)
        expected.rerun = cache(partial(self.at, threshold, image, proposals, inputs=inputs))
        return expected


class _Witnessed(Expected):
    """A graph does not show the scores behind a best pixel or label. Another ties with it if the
    module itself picks that one under a small fraction of a grey level of noise."""

    rerun: Callable[[Jitter], Expected]

    def _witnesses(self) -> Iterator[Expected]:
        return map(self.rerun, _WITNESSES)

    def keypoints_tie(self, row: int, points: np.ndarray) -> np.ndarray:
        ties = np.zeros(len(points), bool)
        for other in self._witnesses():
            partner = same_detection(self, row, other)
            if partner is not None and other.keypoints is not None:
                ties |= (
                    np.abs(other.keypoints[partner, :, :2] - points).max(1) * self.scale
                    <= BOX_LIMIT
                )
        return ties & (
            np.abs(self.outputs["keypoints"][row, :, :2] - points).max(1) * self.scale > BOX_LIMIT
        )

    def labels_tie(self, where: np.ndarray, labels: np.ndarray) -> np.ndarray:
        ties = labels == self.outputs["semantic"][where]
        for jitter in _WITNESSES:
            if not ties.all():
                ties |= labels == self.rerun(jitter).outputs["semantic"][where]
        return ties

    def runner_up(self) -> np.ndarray:
        best = second = self.outputs["semantic"]
        for other in self._witnesses():
            second = np.where(second == best, other.outputs["semantic"], second)
        return second


class _Noise(TorchFunctionMode):
    """Disturbs the input of the first layer, which is the resized and normalised image."""

    def __init__(self, jitter: Jitter | None) -> None:
        super().__init__()
        self.jitter = jitter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.jitter and func in (torch.conv2d, torch.ops.aten.conv2d.default):
            (seed, size), self.jitter, given = self.jitter, None, args[0]
            noise = 2 * torch.rand(given.shape, generator=torch.Generator().manual_seed(seed)) - 1
            args = given + noise * (size * given.abs().max() / 128), *args[1:]
        return func(*args, **(kwargs or {}))
