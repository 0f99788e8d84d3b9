"""`trace` and `export`: config, model, graph, passes, file, report."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from d2trace.capture.options import GraphOptions
from d2trace.capture.working_copy import working_copy
from d2trace.errors import InputError, VerificationError
from d2trace.formats import SaveOptions, get_format
from d2trace.manifest import Manifest
from d2trace.models.build import build_model, describe
from d2trace.models.info import INFO_ATTRIBUTE, ModelInfo
from d2trace.passes.names import CPU_ONLY_PASSES, check_names
from d2trace.passes.pipeline import tuned_graph
from d2trace.provenance import new_manifest
from d2trace.publish import checksums, staged
from d2trace.runtime.predictor import load
from d2trace.torch_export.exporting import require_capture_support
from d2trace.verify.samples import read_samples, split_calibration

PRECISIONS = ("fp32", "fp16", "int8")
_PORTABLE_PASSES = ("fold_batch_norm", "own_class_masks")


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
    check_names(skip_passes)
    options = GraphOptions(paste_masks, features, batch, static, score_threshold)
    with _own_random_state():
        model, info = _resolve(model, config, weights, overrides, random_weights, imports)
        passes = [*_PORTABLE_PASSES, "follow_input_device"]
        return tuned_graph(model, info, options, passes, skip_passes).graph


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
    _check_choices(precision, calibrate, target, skip_passes)
    file_format = get_format(format)
    file_format.check(precision)
    options = GraphOptions(paste_masks, features, batch, static, score_threshold)
    samples = read_samples(sample_images)
    if target != "cpu" or static or precision != "fp32":
        skip_passes = [*skip_passes, *CPU_ONLY_PASSES]
    passes = [*_PORTABLE_PASSES, *["half_precision"] * (precision == "fp16"), *file_format.PASSES]

    with staged(output, file_format.FILES) as folder, _own_random_state():
        model, info = _resolve(model, config, weights, overrides, random_weights, imports)
        calibration = None
        if calibrate is not None:
            calibration, held_out = split_calibration(calibrate, info, options)
            samples = {**samples, **held_out}
        reference = working_copy(model, score_threshold, features)
        info = replace(info, reference_notes=(*info.reference_notes, *reference.d2trace_repairs))
        say("tracing")
        captured = tuned_graph(model, info, options, passes, skip_passes)
        manifest = new_manifest(format, precision, captured, reference, info, options)
        say(f"saving as {format}")
        file_format.save(captured.graph, folder, manifest, SaveOptions(skip_passes, calibration))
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


def _check_choices(precision: str, calibrate: Any, target: str, skip: Collection[str]) -> None:
    check_names(skip)
    if precision not in PRECISIONS:
        raise InputError(f"unknown precision {precision!r}\n  Choose from: {', '.join(PRECISIONS)}")
    if target not in ("cpu", "gpu"):
        raise InputError(f"unknown target {target!r}\n  Choose cpu or gpu.")
    if (precision == "int8") != (calibrate is not None):
        raise InputError(
            "int8 and calibration go together\n"
            "  Pass --precision int8 --calibrate FOLDER, with images like those you will run on."
        )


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
