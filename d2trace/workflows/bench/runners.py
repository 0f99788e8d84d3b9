"""The two contenders of every race: an artifact, and eager detectron2."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from d2trace.examples import Arrays
from d2trace.settings import ExportSettings
from d2trace.signature import as_keywords

SETTLE_SECONDS = 0.1  # the last contender's threads spin for a moment before they sleep


def artifact(
    path: str,
    threads: int,
    device: str = "cpu",
    stock: bool = False,
    trust_code: bool = False,
    side_inputs: Arrays | None = None,
) -> Callable[[np.ndarray], int]:
    """With `stock`, as its runtime alone would open it."""
    from d2trace.runtime.predictor import Predictor
    from d2trace.verify.routes import for_trials

    predictor = for_trials(Predictor, stock)(
        path, threads=threads, device=device, trust_code=trust_code
    )
    return partial(detect, predictor, side_inputs=side_inputs)


def detect(predictor: Any, image: np.ndarray, side_inputs: Arrays | None = None) -> int:
    found = predictor(image, **as_keywords(side_inputs or predictor.signature.side_examples(image)))
    return len(found if found.masks is None else found.masks)


def eager(
    make_reference: Callable[[], Any],
    threads: int,
    device: str = "cpu",
    side_inputs: Arrays | None = None,
) -> Callable[[np.ndarray], int]:
    import torch

    from d2trace.capture.detector.capture import inputs_of
    from d2trace.capture.detector.outputs import instances_in

    torch.set_num_threads(threads)
    reference = make_reference()
    reference.model.to(device)
    examples = inputs_of(reference.info, ExportSettings()).side_examples

    def detect(image: np.ndarray) -> int:
        inputs = reference.prepare(image, **as_keywords(side_inputs or examples(image)))
        with torch.no_grad():
            found = instances_in(reference.result_for(inputs))
        return 0 if found is None else len(found.to("cpu"))

    return detect
