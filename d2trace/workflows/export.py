"""`d2trace.trace` and `d2trace.export`: from what the user hands over to a subject."""

import inspect
import os
import shutil
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from torch import fx, nn

from d2trace.capture.detector.capture import capture, inputs_of
from d2trace.capture.graph.exporting import require_capture_support
from d2trace.capture.module.boundaries import stages_of
from d2trace.capture.module.nesting import detector_module
from d2trace.capture.module.retracing import loaded_in
from d2trace.capture.threshold.setting import resolve_at
from d2trace.errors import InputError, tell
from d2trace.formats import check_pass_names, format_for
from d2trace.formats.passes import FOLLOW_INPUT_DEVICE, PORTABLE, TIES_BY_INDEX
from d2trace.formats.passes.pipeline import tune
from d2trace.formats.passes.runner import PassRunner
from d2trace.manifest import MANIFEST_NAME, RECORD_NAME, Manifest
from d2trace.models.handed_over import resolve
from d2trace.models.info import ModelInfo
from d2trace.publish import staged
from d2trace.settings import ExportOptions, ExportSettings, GraphOptions, ModelOptions, pick, takes
from d2trace.tracing.precision import full_precision
from d2trace.tracing.state import random_state_kept
from d2trace.verify.branches.account import unchecked
from d2trace.verify.detector.input_axes import with_input_specs
from d2trace.verify.samples import check_samples, read_samples, split_calibration
from d2trace.workflows import pipeline
from d2trace.workflows.report.file import Destination, reporting
from d2trace.workflows.subjects import Part, WholeModel, check_options_of_part


@dataclass(frozen=True)
class TraceRequest(GraphOptions, ModelOptions):
    model: Any
    _: KW_ONLY
    config: Any = None


@dataclass(frozen=True)
class ExportRequest(ExportOptions, ModelOptions):
    model: Any
    output: str | os.PathLike[str]
    _: KW_ONLY
    config: Any = None
    part: str | None = None
    example_inputs: Any = None
    sample_images: Sequence[Any] = ()
    record_samples: bool = False
    verify: bool = True
    report: Destination = None
    progress: pipeline.Say | None = None


@takes(TraceRequest)
def trace(request: TraceRequest) -> fx.GraphModule:
    """The whole detector as one GraphModule: an RGB image in, a dict of tensors out.

    `model` is a config, a DefaultPredictor or a live model, which is left as it was. A live model
    that `build_model` did not make also needs its `config`. The module is of the kind that
    `load_module` gives. It is not verified; `export` does that.
    """
    require_capture_support()
    settings, options = pick(ExportSettings, request), pick(ModelOptions, request)
    check_pass_names(settings)
    with random_state_kept(), full_precision():
        model, info = resolve_at(settings.score_threshold, request.model, request.config, options)
        captured = capture(model, info := with_input_specs(model, info, settings), settings)
        tune(captured, PassRunner((*PORTABLE, TIES_BY_INDEX, FOLLOW_INPUT_DEVICE), settings))
    tell(*info.notes, *captured.notes, *unchecked(captured.branches))
    manifest = pipeline.manifest_of(captured, info, settings)
    return detector_module(captured.graph, stages_of(captured.graph), manifest)


@takes(ExportRequest)
def export(request: ExportRequest) -> Manifest:
    """Trace, tune, save, reload and verify `model`, then publish it in the folder `output`.

    On any error nothing is published, and an earlier artifact in `output` stays whole.
    With `part`, only the module at that path is exported. With `example_inputs`, a tuple of
    arguments, `model` is any module and needs no config. `report` names an HTML file, which is
    written also if verification fails. docs/export.md describes the options.
    """
    say = request.progress or _silent
    require_capture_support()
    settings = pick(ExportSettings, request)
    if isinstance(request.model, str | os.PathLike) and not request.trust_code:
        settings = settings.for_model(quantized=False)  # only a pickle can be
    files = [*format_for(settings).files, RECORD_NAME]
    _check(request)
    with (
        reporting(request.report, request.output) as report,
        staged(request.output, files) as folder,
        random_state_kept(),
        full_precision(),
    ):
        return pipeline.run(_subject(request, settings, say), folder, request.verify, say, report)


def verify_written(model: Any, folder: Path, **options: Any) -> Manifest:
    """Verifies what `export` has put in `folder` for the same arguments and `verify=False`."""
    request, manifest = ExportRequest(model, folder, **options), Manifest.read(folder)
    with staged(folder, [*manifest.checksums, RECORD_NAME]) as copy:
        for name in (*manifest.checksums, MANIFEST_NAME):
            shutil.copyfile(folder / name, copy / name)
        notes = [note for note in manifest.notes if note not in unchecked(manifest.branches)]
        with random_state_kept(), full_precision():
            subject = _subject(request, pick(ExportSettings, request), _silent)
            return pipeline.finish(subject, replace(manifest, notes=notes), copy, True, _silent)


def _silent(_message: str) -> None:
    pass


def _check(request: ExportRequest) -> None:
    """What can be refused before a model is built."""
    check_samples(request.sample_images)
    has_samples = len(request.sample_images) > 0
    if request.record_samples and not (request.verify and has_samples and request.part is None):
        raise InputError(
            "--record-samples stores the pictures that a whole model was verified on\n"
            "  Give it with --sample-image, and without --no-verify and --part."
        )
    if request.part is not None or request.example_inputs is not None:
        check_options_of_part(request)
    if request.example_inputs is not None:
        others = {"config": request.config, "part": request.part, "sample_images": has_samples}
        for name in (*pick(ModelOptions, request).given(), *filter(others.get, others)):
            raise InputError(f"{name} has no effect with example_inputs\n  Leave one of them out.")


def _subject(
    request: ExportRequest, settings: ExportSettings, say: pipeline.Say
) -> pipeline.Subject:
    if request.example_inputs is not None:
        return Part.with_example(request.model, request.example_inputs, settings)
    if loaded_in(request.model) and request.config is None:
        raise InputError(
            "this is or holds a module that d2trace has captured already\n"
            "  Pass it to d2trace.convert, or give example_inputs."
        )
    if not isinstance(request.model, nn.Module):
        say("building the model")
    options, part = pick(ModelOptions, request), request.part
    threshold, images = settings.score_threshold, request.sample_images
    model, info = resolve_at(threshold, request.model, request.config, options, part is not None)
    if part is not None:
        return Part.of_model(model, info, part, settings, images)
    return WholeModel(model, info, settings, images, request.record_samples)


def check_live_export(config: Any, output: Path, options: dict[str, Any]) -> ModelInfo:
    """Raises what `export(model, output, config=config, **options)` would raise for any model."""
    try:
        inspect.signature(export).bind(None, output, config=config, **options)
    except TypeError as error:
        raise InputError(f"d2trace.export {error}") from error
    request = ExportRequest(None, output, config=config, **options)
    settings = pick(ExportSettings, request)
    format_for(settings.for_model(quantized=False))  # a quantized one needs no precision
    _check(request)
    _, info = resolve(nn.Module(), config, pick(ModelOptions, request), request.part is not None)
    read_samples(request.sample_images, info.rule, settings.pixel_range)
    if settings.calibrate is not None:
        split_calibration(info.rule, inputs_of(info, settings), settings)
    return info
