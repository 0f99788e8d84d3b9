"""A quick comparison of a cached export with the model as it runs now."""

from pathlib import Path

from torch import nn

from d2trace.capture.detector.capture import probe_image
from d2trace.capture.working_copy import working_copy
from d2trace.errors import VerificationError
from d2trace.manifest import RECORD_NAME
from d2trace.runtime.predictor import Predictor
from d2trace.verify.cases import Case
from d2trace.verify.detector.reference import Reference
from d2trace.verify.detector.suite import DetectorSuite
from d2trace.verify.driver import Verifier
from d2trace.verify.recorded.file import read_record
from d2trace.verify.recorded.recording import gives_again
from d2trace.verify.routes import Route


def still_agrees(model: nn.Module, folder: Path, predictor: Predictor) -> bool:
    """By the record, whose scenes are sure to have detections, unless logits left no room."""
    reference, manifest = Reference(working_copy(model, None, False)), predictor.manifest
    if RECORD_NAME in manifest.checksums:
        scenes, limit = read_record(folder / RECORD_NAME, manifest)
        return gives_again(reference, scenes, manifest, limit)
    verifier = Verifier(
        DetectorSuite(manifest, reference, {}), [Route("the cache", lambda: predictor)]
    )
    try:
        return verifier.check(Case("a scene", probe_image(reference.info, 0))) is not None
    except VerificationError:
        return False
