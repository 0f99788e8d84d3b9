"""What can be exported: a whole model, one of its parts, or any module with examples."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from d2trace.capture.captured import Captured
from d2trace.capture.detector.capture import capture, inputs_of
from d2trace.capture.module.retracing import check_doubles
from d2trace.capture.part.arguments import Call
from d2trace.capture.part.capture import capture_part
from d2trace.capture.quantized.simulate import is_quantized
from d2trace.capture.threshold.setting import check_settable
from d2trace.capture.working_copy import with_repairs, working_copy
from d2trace.errors import InputError, VerificationError
from d2trace.formats import format_for
from d2trace.manifest import Manifest
from d2trace.models.further_inputs import refuse_held_inputs
from d2trace.models.info import INFO_ATTRIBUTE, InputRule, ModelInfo
from d2trace.models.weights.fingerprint import state_digest
from d2trace.settings import ExportOptions, ExportSettings
from d2trace.signature import Signature
from d2trace.symbolic.swap import find_part
from d2trace.verify.branches.account import assumptions
from d2trace.verify.cases import Mismatch
from d2trace.verify.detector.input_axes import with_input_axes, with_input_specs
from d2trace.verify.detector.reference import Reference
from d2trace.verify.detector.stages import failing_stage
from d2trace.verify.detector.suite import DetectorSuite
from d2trace.verify.detector.unusual import range_examples
from d2trace.verify.part.calls import recorded_calls
from d2trace.verify.part.examples import varied_calls
from d2trace.verify.part.suite import PartSuite
from d2trace.verify.recorded.recording import record
from d2trace.verify.routes import Route
from d2trace.verify.samples import picture_for, read_samples, split_calibration
from d2trace.workflows.pipeline import Say, Subject

_OPTIONS_OF_PARTS = ("format", "target", "score_threshold", "skip_passes", "pixel_range")
INT8_SIMULATED = (
    "this format computes the model's int8 layers in float, which is slower than fp32; "
    "for real int8, use --format onnx or openvino"
)


class Detector(Subject):
    """What is verified on images. `recorded` are the user's pictures that its record holds."""

    name = ""

    def __init__(
        self,
        model: nn.Module,
        reference: Reference,
        inputs: Signature,
        settings: ExportSettings,
        sample_images: Sequence[Any],
        record_samples: bool = False,
    ) -> None:
        self.model, self.reference, self.info = model, reference, (info := reference.info)
        if settings.precision not in format_for(settings).precisions:
            self.info = replace(info, notes=(*info.notes, INT8_SIMULATED))
        self.samples = read_samples(sample_images, info.rule, settings.pixel_range)
        self.recorded = dict(self.samples) if record_samples else {}
        if settings.calibrate is not None:
            self.calibration, held_out = split_calibration(info.rule, inputs, settings)
            self.samples.update(held_out)
        examples = partial(range_examples, self.samples, info, inputs, settings)
        self.settings = replace(settings, examples=examples)

    def suite(self, manifest: Manifest) -> DetectorSuite:
        return DetectorSuite(manifest, self.reference, self.samples)

    def record(self, manifest: Manifest, route: Route, folder: Path, say: Say) -> list[str]:
        say("recording results for `verify --recorded`")
        return record(self.reference, manifest, route, self.recorded, folder)


class WholeModel(Detector):
    def __init__(
        self, model: nn.Module, info: ModelInfo, settings: ExportSettings, *samples: Any
    ) -> None:
        settings = settings.for_model(is_quantized(model))
        info = with_input_specs(model, info, settings)
        copy = working_copy(model, settings.score_threshold, settings.features)
        reference = Reference(copy, with_repairs(info, copy), settings.class_scores)
        super().__init__(model, reference, inputs_of(info, settings), settings, *samples)

    def capture(self, model: nn.Module, settings: ExportSettings) -> Captured:
        return capture(model, self.info.for_squares(settings.square), settings)

    def explained(self, mismatch: Mismatch, manifest: Manifest, say: Say) -> Exception:
        if manifest.precision != "fp32":
            return mismatch
        say("the results differ; finding the stage")
        stage = failing_stage(self.model, self.reference, manifest, self.settings, mismatch.case)
        lines = [str(mismatch), stage, *assumptions(manifest.branches), "Nothing was published."]
        return VerificationError("\n  ".join(lines))


class Part(Subject):
    """A private copy of a module as it was handed over, and calls of it."""

    def __init__(
        self,
        part: nn.Module,
        path: str | None,
        info: ModelInfo,
        settings: ExportSettings,
        calls: list[Call],
        untried: Sequence[str] = (),
    ) -> None:
        if is_quantized(part):
            raise InputError(
                "a part is verified in fp32, and this one is quantized\n  Export the whole model."
            )
        self.model, self.path, self.info, self.name = part, path, info, path or "the part"
        self.settings, self.calls, self.untried = settings, calls, untried

    @classmethod
    def of_model(
        cls, model: nn.Module, info: ModelInfo, path: str, settings: ExportSettings, images: Any
    ) -> "Part":
        find_part(model, path)
        refuse_held_inputs(info)
        copy, recorder = (working_copy(model, settings.score_threshold, False) for _ in range(2))
        setattr(recorder, INFO_ATTRIBUTE, with_input_axes(model, info))
        pictures = read_samples(images, info.rule, settings.pixel_range)
        calls = recorded_calls(
            recorder, path, info, pictures or {"a picture": picture_for(info.rule)}
        )
        return cls(find_part(copy, path), path, with_repairs(info, copy), settings, calls)

    @classmethod
    def with_example(cls, module: Any, example: Any, settings: ExportSettings) -> "Part":
        if not isinstance(module, nn.Module):
            raise InputError(
                f"example_inputs go with a torch.nn.Module, not a {type(module).__name__}\n"
                '  For a part of a config\'s model, pass part="backbone" instead.'
            )
        check_doubles(module, settings.format)
        check_settable(module, settings.score_threshold)
        info = ModelInfo(InputRule(), source={"live": True, "state_sha256": state_digest(module)})
        copy = working_copy(module, settings.score_threshold, False)
        calls, untried, notes = varied_calls(copy, example)
        return cls(
            copy, None, replace(with_repairs(info, copy), notes=notes), settings, calls, untried
        )

    def capture(self, model: nn.Module, settings: ExportSettings) -> Captured:
        captured = capture_part(model, self.calls, settings)
        return replace(captured, part={"path": self.path, **(captured.part or {})})

    def suite(self, manifest: Manifest) -> PartSuite:
        return PartSuite(manifest, self.model, self.calls, self.untried)


def check_options_of_part(options: ExportOptions) -> None:
    for entry in fields(ExportOptions):
        if entry.name not in _OPTIONS_OF_PARTS and getattr(options, entry.name) != entry.default:
            raise InputError(
                f"--{entry.name.replace('_', '-')} has no effect on a part\n"
                "  Leave it out, or export the whole model."
            )
