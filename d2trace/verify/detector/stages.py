"""Finds the stage of an export that brought in a mismatch."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from d2trace.capture.detector.capture import capture
from d2trace.errors import VerificationError
from d2trace.formats import optional_passes
from d2trace.formats.base import LoadOptions
from d2trace.formats.passes.pipeline import tune
from d2trace.formats.passes.runner import PassRunner
from d2trace.formats.torch.session import session_for
from d2trace.manifest import Manifest
from d2trace.runtime.detections import Detections
from d2trace.settings import ExportSettings
from d2trace.signature import IMAGE
from d2trace.verify.cases import Case
from d2trace.verify.detector.reference import Reference
from d2trace.verify.detector.suite import DetectorSuite
from d2trace.verify.driver import Verifier
from d2trace.verify.routes import Route
from d2trace.verify.scenes import companions


def failing_stage(
    model: nn.Module, reference: Reference, manifest: Manifest, settings: ExportSettings, case: Case
) -> str:
    """Runs the failing images through the graph as captured, before any pass or file."""
    plain = replace(settings, batch=None, static=None, skip_passes=optional_passes())
    tune(captured := capture(model, reference.info, plain), PassRunner((), plain))
    session = session_for(captured.graph, LoadOptions(score_threshold=case.threshold))

    def candidate(image: np.ndarray, inputs: Any = (), **proposals: np.ndarray) -> Detections:
        return Detections(image.shape[:2], session({IMAGE: image, **proposals, **dict(inputs)}))

    as_captured = Manifest(
        manifest.format,
        list(captured.inputs),
        list(captured.signature.outputs),
        preprocessing=manifest.preprocessing,
        thresholds=captured.thresholds,
    )
    routes = [Route("the graph", lambda **_: candidate)]
    verifier = Verifier(DetectorSuite(as_captured, reference, {}), routes)
    try:
        for image in companions(case.image, settings.batch or 1):
            for trial in verifier.trials(replace(case, image=image)):
                verifier.judge.weigh(trial)
    except VerificationError:
        causes = "a stand-in is at fault, or the model keeps state between calls"
        if case.threshold is not None:
            causes += ", or it keeps a copy of `test_score_thresh`"
        return (
            f"stage: capture. The graph differs before any tuning, so {causes}. "
            f"Stand-ins used: {', '.join(captured.rewrites)}"
        )
    passes = [n for n in (*manifest.passes, *manifest.load_passes) if n in optional_passes()]
    padding = "; leave out --batch and --static" if settings.padded else ""
    return (
        f"stage: tuning or the {manifest.format} runtime; the graph as captured is right. Try "
        f"another --format{padding}, or --skip-pass with one of: {', '.join(passes)}"
    )
