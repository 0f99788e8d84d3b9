"""The user's model behind its own pre- and post-processing: what an export is compared with."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from d2trace.capture.own_code.noise import SEED
from d2trace.capture.threshold.constant import threshold_moved
from d2trace.errors import InputError
from d2trace.examples import Arrays
from d2trace.models.further_inputs import call_model
from d2trace.models.info import INFO_ATTRIBUTE, ModelInfo
from d2trace.models.preprocess import eager_inputs
from d2trace.verify.detector.class_scores import class_scores_added
from d2trace.verify.detector.reading import read_result
from d2trace.verify.detector.tie_breaking import leaning, settle
from d2trace.verify.expected import Expected
from d2trace.verify.judges.ties import Lean


class Reference:
    """Runs `model` as it is, one image at a time, outside every rewrite."""

    name = "eager detectron2"

    def __init__(
        self, model: nn.Module, info: ModelInfo | None = None, class_scores: bool = False
    ) -> None:
        self._fields_added = class_scores_added if class_scores else nullcontext
        self.model, self.info = model, info or getattr(model, INFO_ATTRIBUTE)

    def __call__(
        self,
        image: np.ndarray,
        proposals: np.ndarray | None = None,
        jitter: tuple[int, float] | None = None,
        inputs: Arrays | None = None,
    ) -> Expected:
        """`jitter` is a seed and a size, in grey levels, of noise to add to the resized image;
        or a `Lean`."""
        entry = self.prepare(image, proposals, inputs)
        lean = jitter if isinstance(jitter, Lean) else None
        if jitter is not None and lean is None:
            noise = torch.rand(
                entry["image"].shape, generator=torch.Generator().manual_seed(jitter[0])
            )
            entry["image"] = (
                entry["image"] + (2 * noise - 1) * jitter[1] * self.info.rule.grey_level
            )
        network_size = entry["image"].shape[1:]
        ties = leaning(lean, network_size) if lean else nullcontext()
        with torch.no_grad(), torch.random.fork_rng(devices=[]), ties, self._fields_added():
            torch.default_generator.manual_seed(SEED)  # the export holds the noise of this seed
            result = self.result_for(entry)
        expected = read_result(result, image.shape[:2], self.info.labels)
        expected.scale = network_size[0] / image.shape[0]
        expected.network_pixels = network_size.numel()
        if lean:
            settle(expected, lean.found)
        return expected

    def result_for(self, inputs: dict[str, Any]) -> Any:
        """A model that takes one image at a time may give its result without a list."""
        results = call_model(self.model, [inputs])
        if isinstance(results, (list, tuple)):
            (results,) = results
        return results

    def at(self, threshold: float | None, *arguments: Any, **keywords: Any) -> Expected:
        with threshold_moved(self.model, threshold):
            return self(*arguments, **keywords)

    def prepare(
        self, image: np.ndarray, proposals: np.ndarray | None = None, inputs: Arrays | None = None
    ) -> dict[str, Any]:
        """An example never stands in for a tensor that the caller does not give."""
        for name in (self.info.examples or {}).keys() - (inputs or {}).keys():
            raise InputError(
                f"the model takes the tensor {name!r} with each image, which this command cannot "
                "give it\n  Export it with `d2trace trace`, and compare the artifacts with "
                "`d2trace eval` and `d2trace bench`."
            )
        return eager_inputs(self.info, image, proposals=proposals, inputs=inputs)
