"""Checks a published artifact again, against the model that it was made from."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from d2trace.errors import InputError, VerificationError
from d2trace.runtime.predictor import load
from d2trace.verify.original import reference_for


def verify_artifact(
    artifact: str | os.PathLike[str],
    model: Any = None,
    *,
    sample_images: Sequence[Any] = (),
    device: str = "cpu",
    max_loss: float | None = None,
    progress: Callable[[str], None] | None = None,
    **model_options: Any,
) -> dict[str, Any]:
    """Compare the artifact with eager detectron2, and give the report. Raises if they differ.

    `model` is a config or a live model, and `model_options` are the keywords of `build_model`.
    What they leave out comes from the manifest, except code to run.
    """
    say = progress or (lambda _message: None)
    predictor = load(artifact, device=device)
    manifest = predictor.manifest
    if manifest.part is not None and manifest.part["path"] is None:
        raise InputError(
            "this part was exported from example inputs, which were not stored\n"
            "  Export it again: every export is verified."
        )
    say("building the model")
    reference = reference_for(manifest, model, **model_options)

    from d2trace.parts.export import part_of
    from d2trace.tracing.state import random_state_kept
    from d2trace.verify.candidates import routes_to
    from d2trace.verify.samples import read_samples
    from d2trace.verify.suite import Suite

    limit = (manifest.verification or {}).get("max_loss") if max_loss is None else max_loss
    try:
        with random_state_kept():
            if manifest.part is not None:
                path = manifest.part["path"]
                subject = part_of(reference.model, reference.info, path, None, sample_images)
                return subject.verify(Path(artifact), manifest, say, device)
            routes = routes_to(Path(artifact), manifest, device)
            suite = Suite(reference, manifest, routes, say, limit)
            return suite.run(read_samples(sample_images, predictor.signature.channels))
    except VerificationError as error:
        recorded, used = (one.source.get("state_sha256") for one in (manifest, reference.info))
        if manifest.source.get("live") and not reference.info.source.get("live"):
            cause = "changes that no checkpoint holds" if recorded == used else "other weights"
            raise VerificationError(
                f"{error}\n  It was exported from a live model, which may have had {cause}. "
                "Pass that model to d2trace.verify_artifact."
            ) from error
        raise
