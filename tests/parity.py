"""Holds a graph or a loaded artifact to eager detectron2, in tests."""

import numpy as np

from d2trace.formats.base import LoadOptions
from d2trace.formats.torch.session import session_for
from d2trace.runtime.detections import Detections
from d2trace.verify.detector.reference import Reference
from d2trace.verify.judges.compare import compare


def as_predictor(graph):
    session = session_for(graph, LoadOptions())
    return lambda image: Detections(image.shape[:2], session({"image": image}))


def assert_same(model, image, found):
    """Returns how many detections agreed, for the caller to assert on."""
    reference = Reference(model)
    expected = reference(image)
    whole = ("semantic", "panoptic", "segments", "mask_steps", *expected.image_extras)
    rows = [name for name in found.outputs if name not in whole]
    verdict = compare(expected, found, rows, {}, lambda j: reference(image, jitter=j))
    assert verdict.problem is None
    return len(verdict.matching.pairs)


def discs(height, width, count):
    """`count` coloured discs in a row on grey, which the demo model takes for circles."""
    ys, xs = np.ogrid[:height, :width]
    image = np.random.default_rng(0).integers(60, 70, (height, width, 3), np.uint8)
    for n in range(count):
        x, radius = width * (n + 0.5) / count, min(height / 4, width / count / 2.6)
        image[(ys - height / 2) ** 2 + (xs - x) ** 2 < radius**2] = (230, 60 + 25 * n, 90)
    return image
