"""`trace` and `export`: config, model, graph, passes, file, report."""

import inspect
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import fx, nn

from d2trace.capture.capture import capture, inputs_of
from d2trace.capture.threshold_setting import check_settable, resolve_at
from d2trace.capture.working_copy import with_repairs, working_copy
from d2trace.errors import InputError, VerificationError, tell
from d2trace.formats import check_pass_names, format_for, passes_for
from d2trace.formats.base import Draft
from d2trace.manifest import RECORD_NAME, Manifest
from d2trace.models.build import build_model
from d2trace.models.handed_over import resolve
from d2trace.models.info import ModelInfo
from d2trace.parts import export as parts
from d2trace.passes import FOLLOW_INPUT_DEVICE, PORTABLE, TIES_BY_INDEX
from d2trace.passes.runner import PassRunner
from d2trace.provenance import concluded, new_manifest
from d2trace.publish import staged
from d2trace.quantized.simulate import is_quantized
from d2trace.settings import ExportSettings
from d2trace.torch_export.exporting import require_capture_support
from d2trace.tracing.precision import full_precision
from d2trace.tracing.state import random_state_kept
from d2trace.verify.branches import assumptions, unchecked
from d2trace.verify.candidates import routes_to
from d2trace.verify.cases import Mismatch
from d2trace.verify.extremes import range_examples
from d2trace.verify.recording import record
from d2trace.verify.reference import Reference
from d2trace.verify.samples import check_samples, read_samples, split_calibration
from d2trace.verify.stages import failing_stage
from d2trace.verify.suite import Suite
from d2trace.verify.twins import Twins

_OF_THE_MODEL = inspect.signature(build_model).parameters
_INT8_SIMULATED = (
    "this format computes the model's int8 layers in float, which is slower than fp32; "
    "for real int8, use --format onnx or openvino"
)


def trace(
    model: Any,
    *,
    config: Any = None,
    weights: str | os.PathLike | None = None,
    overrides: Sequence[Any] = (),
    random_weights: bool = False,
    imports: Sequence[Any] = (),
    trust_code: bool = False,
    ema: bool = False,
    without: Sequence[str] = (),
    paste_masks: bool = False,
    features: bool = False,
    batch: int | None = None,
    static: tuple[int, int] | None = None,
    score_threshold: float | None = None,
    skip_passes: Collection[str] = (),
) -> fx.GraphModule:
    """The whole detector as one GraphModule: an RGB image in, a dict of tensors out.

    `model` is a config, a DefaultPredictor or a live model, which is left as it was. A live model
    that `build_model` did not make also needs its `config`. The graph is not verified; `export`
    does that.
    """
    require_capture_support()
    settings = ExportSettings(
        paste_masks=paste_masks,
        features=features,
        batch=batch,
        static=static,
        score_threshold=score_threshold,
        skip_passes=frozenset(skip_passes),
    )
    check_pass_names(settings)
    options = {"weights": weights, "overrides": overrides, "random_weights": random_weights}
    options |= {"imports": imports, "trust_code": trust_code, "ema": ema, "without": without}
    with random_state_kept(), full_precision():
        model, info = resolve_at(score_threshold, model, config, options)
        passes = PassRunner((*PORTABLE, TIES_BY_INDEX, FOLLOW_INPUT_DEVICE), settings)
        captured = capture(model, info, passes)
    tell(*info.notes, *captured.notes, *unchecked(captured.branches))
    return captured.graph


def export(
    model: Any,
    output: str | os.PathLike,
    *,
    config: Any = None,
    weights: str | os.PathLike | None = None,
    overrides: Sequence[Any] = (),
    random_weights: bool = False,
    imports: Sequence[Any] = (),
    trust_code: bool = False,
    ema: bool = False,
    without: Sequence[str] = (),
    class_names: Sequence[str] | os.PathLike | None = None,
    format: str = "graphmodule",
    sample_images: Sequence[Any] = (),
    pixel_range: tuple[float, float] | None = None,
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
    part: str | None = None,
    example_inputs: Any = None,
    record_samples: bool = False,
) -> Manifest:
    """Trace, tune, save, reload and verify `model`, then publish it in the folder `output`.

    On any error nothing is published, and an earlier artifact in `output` stays whole.
    With `part`, only the module at that path is exported. With `example_inputs`, a tuple of
    arguments, `model` is any module and needs no config. docs/export.md describes the options.
    """
    say = progress or (lambda _message: None)
    require_capture_support()
    settings = ExportSettings(
        format=format,
        precision=precision,
        target=target,
        paste_masks=paste_masks,
        features=features,
        batch=batch,
        static=static,
        score_threshold=score_threshold,
        calibrate=calibrate,
        pixel_range=pixel_range,
        max_loss=max_loss,
        skip_passes=frozenset(skip_passes),
    )
    if isinstance(model, str | os.PathLike) and not trust_code:  # then it cannot be quantized
        settings = settings.for_model(quantized=False)
    files = [*format_for(settings).files, RECORD_NAME]
    check_samples(sample_images)
    if record_samples and not (verify and len(sample_images) and part is None):
        raise InputError(
            "--record-samples stores the pictures that a whole model was verified on\n"
            "  Give it with --sample-image, and without --no-verify and --part."
        )
    options = {"weights": weights, "overrides": overrides, "random_weights": random_weights}
    options |= {"imports": imports, "trust_code": trust_code, "ema": ema, "without": without}

    options["class_names"] = class_names
    if part is not None or example_inputs is not None:
        parts.check_settings(settings)
    if example_inputs is not None:
        _refuse_given({**options, "config": config, "part": part, "sample_images": sample_images})

    with staged(output, files) as folder, random_state_kept(), full_precision():
        if example_inputs is not None:
            check_settable(model, score_threshold)
            subject = parts.standalone_part(model, example_inputs, score_threshold)
            return parts.export_part(subject, settings, folder, verify, say)
        if not isinstance(model, nn.Module):
            say("building the model")
        model, info = resolve_at(score_threshold, model, config, options, part is not None)
        if part is not None:
            subject = parts.part_of(model, info, part, score_threshold, sample_images, pixel_range)
            return parts.export_part(subject, settings, folder, verify, say)
        settings = settings.for_model(is_quantized(model))
        if settings.precision not in format_for(settings).precisions:
            info = replace(info, notes=(*info.notes, _INT8_SIMULATED))
        copy = working_copy(model, score_threshold, features)
        reference = Reference(copy, with_repairs(info, copy))
        tell(*info.notes, *reference.info.reference_notes)
        samples = read_samples(sample_images, info.rule.channels, info.rule.pixel_type, pixel_range)
        given = list(samples)
        examples = partial(range_examples, samples, info, inputs_of(info, settings), settings)
        settings = replace(settings, examples=examples)
        manifest = _write(model, reference, settings, folder, samples, say)
        if not verify:
            return concluded(manifest, folder, None)
        recorded = {name: samples[name] for name in given if record_samples}
        report, notes = _verify(
            model, reference, manifest, settings, folder, samples, recorded, say
        )
        return concluded(manifest, folder, report, notes)


def check_live_export(config: Any, output: Path, options: dict[str, Any]) -> ModelInfo:
    """Raises what `export(model, output, config=config, **options)` would raise for any model."""
    try:
        inspect.signature(export).bind(None, output, config=config, **options)
    except TypeError as error:
        raise InputError(f"d2trace.export {error}") from error
    chosen = {one.name: options[one.name] for one in fields(ExportSettings) if one.name in options}
    settings = ExportSettings(**{**chosen, "skip_passes": frozenset(chosen.get("skip_passes", ()))})
    format_for(settings.for_model(quantized=False))  # a quantized one needs no precision
    if options.get("part") is not None:
        parts.check_settings(settings)
    of_the_model = {name: value for name, value in options.items() if name in _OF_THE_MODEL}
    _, info = resolve(nn.Module(), config, of_the_model, options.get("part") is not None)
    samples = options.get("sample_images", ())
    read_samples(samples, info.rule.channels, info.rule.pixel_type, settings.pixel_range)
    if settings.calibrate is not None:
        split_calibration(settings.calibrate, inputs_of(info, settings), settings)
    return info


def _refuse_given(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if isinstance(value, np.ndarray) or value:
            raise InputError(f"{name} has no effect with example_inputs\n  Leave one of them out.")


def _write(
    model: nn.Module,
    reference: Reference,
    settings: ExportSettings,
    folder: Path,
    samples: dict[str, np.ndarray],
    say: Callable[[str], None],
) -> Manifest:
    """Adds to `samples` the images that calibration is not shown."""
    info, passes, calibration = reference.info, passes_for(settings), None
    if settings.calibrate is not None:
        inputs = inputs_of(info, settings)
        calibration, held_out = split_calibration(settings.calibrate, inputs, settings)
        samples.update(held_out)
    say("tracing")
    captured = capture(model, info, passes)
    tell(*captured.notes)
    say(f"saving as {settings.format}")
    draft = Draft(captured.graph, captured.signature, info.labels, passes, calibration)
    format_for(settings).save(draft, folder)
    manifest = new_manifest(folder, captured, info, passes)
    manifest.write(folder)
    return manifest


def _verify(
    model: nn.Module,
    reference: Reference,
    manifest: Manifest,
    settings: ExportSettings,
    folder: Path,
    samples: dict[str, np.ndarray],
    recorded: dict[str, np.ndarray],
    say: Callable[[str], None],
) -> tuple[dict[str, Any], list[str]]:
    """The report, and notes on the record. That holds the samples in `recorded`."""

    def write_twin(twin: nn.Module, changed: ExportSettings, elsewhere: Path) -> Manifest:
        return _write(twin, reference, changed, elsewhere, {}, lambda _message: None)

    twins = Twins(model, manifest, settings, write_twin)
    suite = Suite(reference, manifest, routes_to(folder, manifest), say, settings.max_loss, twins)
    try:
        report = suite.run(samples)
        say("recording results for `verify --recorded`")
        return report, record(
            reference,
            replace(manifest, verification=report),
            suite.bench.first_route(),
            recorded,
            folder,
        )
    except Mismatch as mismatch:
        if manifest.precision != "fp32":
            raise
        say("the results differ; finding the stage")
        stage = failing_stage(model, reference, manifest, settings, mismatch.case)
        lines = [str(mismatch), stage, *assumptions(manifest.branches), "Nothing was published."]
        raise VerificationError("\n  ".join(lines)) from mismatch
