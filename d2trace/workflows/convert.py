"""`d2trace.convert`: from a GraphModule to any format, with no config, checkpoint or detectron2."""

import io
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from d2trace.capture.captured import Captured
from d2trace.capture.graph.exporting import require_capture_support
from d2trace.capture.module.retracing import check_doubles, loaded_in
from d2trace.capture.module.source import Source, capture_source
from d2trace.capture.working_copy import working_copy
from d2trace.errors import InputError, VerificationError
from d2trace.formats import get_format
from d2trace.manifest import RECORD_NAME, Manifest
from d2trace.models.info import InputRule, ModelInfo
from d2trace.publish import staged
from d2trace.runtime.side_inputs import Inputs, checked_inputs
from d2trace.settings import ExportSettings, FileOptions, pick, takes
from d2trace.signature import Signature
from d2trace.tracing.precision import full_precision
from d2trace.tracing.state import random_state_kept
from d2trace.verify.cases import Mismatch
from d2trace.verify.detector.source import SourceReference
from d2trace.verify.detector.suite import DetectorSuite
from d2trace.verify.recorded.file import Scene, read_record
from d2trace.verify.recorded.recording import gives_again, keep_record
from d2trace.verify.routes import Route
from d2trace.verify.samples import check_samples
from d2trace.workflows import pipeline
from d2trace.workflows.load_module import load_module
from d2trace.workflows.subjects import INT8_SIMULATED, Detector

_UNVERIFIED = "its source was never compared with detectron2"
_EDITED = "the module no longer gives the results that were recorded with it; its own are recorded"


@dataclass(frozen=True)
class ConvertRequest(FileOptions):
    source: Any
    output: str | os.PathLike[str]
    _: KW_ONLY
    sample_images: Sequence[Any] = ()
    inputs: Inputs | None = None
    verify: bool = True
    trust_code: bool = False
    progress: pipeline.Say | None = None


@takes(ConvertRequest)
def convert(request: ConvertRequest) -> Manifest:
    """Write a GraphModule in another format or precision, verify it, and publish it in `output`.

    `source` is the folder of a graphmodule artifact, or a module from `load_module` or `trace`. It
    may be edited, or be inside a module that takes and gives what it does. It is left as it was.
    `inputs` has examples of its further inputs, to calibrate and verify with.
    """
    require_capture_support()
    check_samples(request.sample_images)
    say, module = request.progress or (lambda _message: None), request.source
    files = [*get_format(request.format).files, RECORD_NAME]
    if is_saved := isinstance(module, str | os.PathLike):
        if Path(module).expanduser().resolve() == Path(request.output).expanduser().resolve():
            raise InputError(
                f"the result would replace its source, {module}\n  Name another output."
            )
        module = load_module(module, trust_code=request.trust_code)
    with staged(request.output, files) as folder, random_state_kept(), full_precision():
        return pipeline.run(_Converted(module, request, is_saved), folder, request.verify, say)


class _Converted(Detector):
    reference: SourceReference

    def __init__(self, module: Any, request: ConvertRequest, is_saved: bool) -> None:
        _check(module)
        check_doubles(module, request.format)
        source = Source(working_copy(module, None, False))
        old, self.old_record = source.manifest, source.model.get_submodule(source.path).record
        if request.score_threshold is not None and "score" not in old.thresholds:
            raise InputError(
                "this module has no score threshold that can be set\n"
                "  Leave the option out, or export the model again with it."
            )
        settings = replace(
            pick(ExportSettings, request),
            batch=old.batch,
            static=(old.static[0], old.static[1]) if old.static else None,
            paste_masks="masks" in Signature.of(old).names(),
            features=bool(old.source.get("features")),
            class_scores=bool(old.source.get("class_scores")),
        ).for_model(quantized=old.precision == "int8")
        info = replace(_info_of(old, is_saved), examples=checked_inputs(old, request.inputs))
        reference = SourceReference(working_copy(source, request.score_threshold, False), info)
        signature = Signature.of(old, info.examples)
        super().__init__(source, reference, signature, settings, request.sample_images)

    def capture(self, model: Any, settings: ExportSettings) -> Captured:
        return capture_source(model, self.info, settings)

    def suite(self, manifest: Manifest) -> DetectorSuite:
        self.reference.signature = Signature.of(manifest)
        return super().suite(manifest)

    def record(
        self, manifest: Manifest, route: Route, folder: Path, say: pipeline.Say
    ) -> list[str]:
        if self.old_record is None:
            return super().record(manifest, route, folder, say)
        if (scenes := self._scenes_that_hold(manifest)) is None:
            return [_EDITED, *super().record(manifest, route, folder, say)]
        return keep_record(scenes, self.reference, manifest, route, folder)

    def _scenes_that_hold(self, manifest: Manifest) -> list[Scene] | None:
        old = self.model.manifest
        scenes, limit = read_record(io.BytesIO(self.old_record), old)
        for scene in scenes:
            if scene.threshold is None and manifest.thresholds != old.thresholds:
                scene.threshold = old.thresholds.get("score")
        as_recorded = replace(manifest, precision=old.precision)
        return scenes if gives_again(self.reference, scenes, as_recorded, limit) else None

    def explained(self, mismatch: Mismatch, manifest: Manifest, say: pipeline.Say) -> Exception:
        return VerificationError(
            f"{mismatch}\n  Try another --format, or export the model. Nothing was published."
        )


def _check(module: nn.Module) -> None:
    if len(found := loaded_in(module)) != 1:
        raise InputError(
            f"convert takes a graphmodule artifact or one module from load_module, and this "
            f"{type(module).__name__} holds {len(found) or 'none'}\n  Use d2trace.export for it."
        )
    (manifest,) = (one.manifest for one in found.values())
    if manifest.part is not None:
        raise InputError(
            "this is one part of a model, and convert checks its result on images\n"
            "  Use d2trace.export(d2trace.load_module(DIR), output, example_inputs=...)."
        )
    if manifest.precision in ("fp16", "bf16"):
        raise InputError(
            f"the source is in {manifest.precision}, and its rounding cannot be taken back\n"
            "  Convert an fp32 artifact, with the --precision that you want."
        )


def _info_of(old: Manifest, is_saved: bool) -> ModelInfo:
    rule = {
        one.name: old.preprocessing[one.name]
        for one in fields(InputRule)
        if one.name in old.preprocessing
    }
    notes = [note for note in old.notes if "--recorded" not in note and note != INT8_SIMULATED]
    return ModelInfo(
        InputRule(**rule),
        old.labels,
        source=old.source | ({} if is_saved else {"live": True}),
        notes=(*notes, *[_UNVERIFIED] * (old.verification is None)),
    )
