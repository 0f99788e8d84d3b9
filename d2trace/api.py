"""`trace` and `export`: config, model, graph, passes, file, report."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from d2trace.capture.capture import capture
from d2trace.capture.working_copy import working_copy
from d2trace.errors import InputError, VerificationError
from d2trace.formats import check_pass_names, format_for, passes_for
from d2trace.formats.base import Draft
from d2trace.manifest import Manifest
from d2trace.models.build import build_model, describe
from d2trace.models.info import INFO_ATTRIBUTE, ModelInfo
from d2trace.passes import FOLLOW_INPUT_DEVICE, PORTABLE
from d2trace.passes.runner import PassRunner
from d2trace.provenance import new_manifest
from d2trace.publish import checksums, staged
from d2trace.runtime.predictor import load
from d2trace.settings import ExportSettings
from d2trace.torch_export.exporting import require_capture_support
from d2trace.verify.samples import read_samples, split_calibration


def trace(
    model: Any,
    *,
    config: Any = None,
    weights: str | os.PathLike | None = None,
    overrides: Sequence[Any] = (),
    random_weights: bool = False,
    imports: Sequence[Any] = (),
    paste_masks: bool = False,
    features: bool = False,
    batch: int | None = None,
    static: tuple[int, int] | None = None,
    score_threshold: float | None = None,
    skip_passes: Collection[str] = (),
) -> fx.GraphModule:
    """The whole detector as one GraphModule: a uint8 RGB image in, a dict of tensors out.

    `model` is a config or a live model, which is left as it was. A live model that `build_model`
    did not make also needs its `config`. The graph is not verified; `export` does that.
    """
    require_capture_support()
    options = ExportSettings(
        paste_masks=paste_masks,
        features=features,
        batch=batch,
        static=static,
        score_threshold=score_threshold,
        skip_passes=frozenset(skip_passes),
    )
    check_pass_names(options)
    with _own_random_state():
        model, info = _resolve(model, config, weights, overrides, random_weights, imports)
        passes = PassRunner((*PORTABLE, FOLLOW_INPUT_DEVICE), options)
        return capture(working_copy(model, score_threshold, features), info, passes).graph


def export(
    model: Any,
    output: str | os.PathLike,
    *,
    config: Any = None,
    weights: str | os.PathLike | None = None,
    overrides: Sequence[Any] = (),
    random_weights: bool = False,
    imports: Sequence[Any] = (),
    format: str = "graphmodule",
    sample_images: Sequence[Any] = (),
    verify: bool = True,
    paste_masks: bool = False,
    features: bool = False,
    batch: int | None = None,
    static: tuple[int, int] | None = None,
    score_threshold: float | None = None,
    precision: str = "fp32",
    calibrate: str | os.PathLike | None = None,
    max_loss: float | None = None,
    target: str = "cpu",
    skip_passes: Collection[str] = (),
    progress: Callable[[str], None] | None = None,
) -> Manifest:
    """Trace, tune, save, reload and verify `model`, then publish it in the folder `output`.

    On any error nothing is published, and an earlier artifact in `output` stays whole.
    docs/export.md describes the options.
    """
    say = progress or (lambda _message: None)
    require_capture_support()
    options = ExportSettings(
        format,
        precision,
        target,
        paste_masks,
        features,
        batch,
        static,
        score_threshold,
        calibrate,
        max_loss,
        frozenset(skip_passes),
    )
    file_format, passes = format_for(options), passes_for(options)
    samples = read_samples(sample_images)
    with staged(output, file_format.files) as folder, _own_random_state():
        model, info = _resolve(model, config, weights, overrides, random_weights, imports)
        calibration = None
        if calibrate is not None:
            calibration, held_out = split_calibration(calibrate, info, options)
            samples = {**samples, **held_out}
        reference = working_copy(model, score_threshold, features)
        info = replace(info, reference_notes=(*info.reference_notes, *reference.d2trace_repairs))
        say("tracing")
        captured = capture(working_copy(model, score_threshold, features), info, passes)
        manifest = new_manifest(format, precision, captured, reference, info, options)
        say(f"saving as {format}")
        file_format.save(
            Draft(captured.graph, captured.signature, info.labels, passes, calibration), folder
        )
        manifest.passes = passes.names("capture", "graph", "file")
        manifest.load_passes = passes.names("load")
        del captured
        manifest.checksums = checksums(folder)
        manifest.write(folder)
        if verify:
            from d2trace.verify.reference import Reference
            from d2trace.verify.stages import failing_stage
            from d2trace.verify.suite import Mismatch, Suite

            suite = Suite(Reference(reference, info), manifest, say)
            try:
                manifest.verification = suite.run(
                    lambda threshold: load(folder, score_threshold=threshold), samples, max_loss
                )
            except Mismatch as mismatch:
                say("the results differ; finding the stage")
                stage = failing_stage(suite, mismatch.case, model, options)
                raise VerificationError(
                    f"{mismatch}\n  {stage}\n  Nothing was published."
                ) from mismatch
            manifest.write(folder)
    return manifest


@contextmanager
def _own_random_state() -> Iterator[None]:
    """detectron2's resize draws from NumPy's generator, even when it has only one choice."""
    state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        np.random.set_state(state)


def _resolve(
    model: Any, config: Any, weights: Any, overrides: Any, random_weights: bool, imports: Any
) -> tuple[nn.Module, ModelInfo]:
    if not isinstance(model, nn.Module):
        model = build_model(
            model, weights, overrides, random_weights=random_weights, imports=imports
        )
        return model, getattr(model, INFO_ATTRIBUTE)
    if weights is not None or random_weights or overrides:
        raise InputError(
            "a live model is exported as it is\n  Pass weights and overrides to build_model."
        )
    info = getattr(getattr(model, "module", model), INFO_ATTRIBUTE, None)
    if config is not None:
        notes = info.reference_notes if info else ()
        return model, replace(describe(config, imports=imports), reference_notes=notes)
    if info is None:
        raise InputError(
            "a model does not know how its images are resized, nor their channel order\n"
            "  Pass its config too: config=cfg"
        )
    return model, info
