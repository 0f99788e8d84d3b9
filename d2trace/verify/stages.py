"""Finds the stage of an export that brought in a mismatch."""

from dataclasses import replace

import numpy as np
from torch import nn

from d2trace.capture.capture import capture
from d2trace.capture.working_copy import working_copy
from d2trace.errors import VerificationError
from d2trace.formats import optional_passes
from d2trace.formats.base import LoadOptions
from d2trace.formats.torch.session import session_for
from d2trace.passes.runner import PassRunner
from d2trace.runtime.detections import Detections
from d2trace.settings import ExportSettings
from d2trace.verify.suite import Case, Suite


def failing_stage(suite: Suite, case: Case, model: nn.Module, options: ExportSettings) -> str:
    """Runs the failing image through the graph as captured, before any pass or file."""

    options = replace(options, batch=None, static=None, skip_passes=frozenset(optional_passes()))
    copy = working_copy(model, options.score_threshold, options.features)
    captured = capture(copy, suite.reference.info, PassRunner((), options))
    session = session_for(captured.graph, LoadOptions(score_threshold=case.threshold))

    def candidate(image: np.ndarray, proposals: np.ndarray | None) -> Detections:
        extra = {} if proposals is None else {"proposals": proposals}
        return Detections(image.shape[:2], session({"image": image, **extra}))

    try:
        suite.check(candidate, case)
    except VerificationError:
        return (
            "stage: capture. The graph differs before any tuning, so a stand-in is at fault, or "
            f"the model keeps state between calls. Stand-ins used: {', '.join(captured.rewrites)}"
        )
    manifest = suite.manifest
    return (
        f"stage: tuning or the {manifest.format} runtime; the graph as captured is right. Try "
        f"another --format, or --skip-pass with one of: "
        + ", ".join(n for n in (*manifest.passes, *manifest.load_passes) if n in optional_passes())
    )
