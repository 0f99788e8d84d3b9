"""A part's way from a model to a verified artifact."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from d2trace.analysis.samples import picture_for
from d2trace.capture.working_copy import with_repairs, working_copy
from d2trace.errors import InputError, tell
from d2trace.formats import format_for, passes_for
from d2trace.formats.base import Draft
from d2trace.manifest import Manifest
from d2trace.models.fingerprint import state_digest
from d2trace.models.info import INFO_ATTRIBUTE, InputRule, ModelInfo
from d2trace.parts.arguments import IMAGE_SIZES, Call
from d2trace.parts.calls import recorded_calls, varied_calls
from d2trace.parts.capture import capture_part
from d2trace.parts.verify import verify_part
from d2trace.provenance import concluded, new_manifest
from d2trace.quantized.simulate import is_quantized
from d2trace.settings import ExportSettings
from d2trace.symbolic.swap import find_part
from d2trace.verify.candidates import routes_to
from d2trace.verify.samples import read_samples
from d2trace.verify.twins import Twins

_SETTINGS_OF_PARTS = ("format", "target", "score_threshold", "skip_passes", "pixel_range")


@dataclass(frozen=True)
class Subject:
    """A private copy of a part as it was handed over, and calls of it."""

    part: nn.Module
    path: str | None
    info: ModelInfo
    calls: list[Call]
    not_covered: list[str]

    def verify(
        self,
        folder: Path,
        manifest: Manifest,
        say: Callable[[str], None],
        device: str = "cpu",
        twins: Twins | None = None,
    ) -> dict[str, Any]:
        routes = routes_to(folder, manifest, device)
        return verify_part(self.part, self.calls, manifest, routes, say, self.not_covered, twins)


def check_settings(settings: ExportSettings) -> None:
    for entry in fields(settings):
        if entry.name not in _SETTINGS_OF_PARTS and getattr(settings, entry.name) != entry.default:
            raise InputError(
                f"--{entry.name.replace('_', '-')} has no effect on a part\n"
                "  Leave it out, or export the whole model."
            )


def part_of(
    model: nn.Module,
    info: ModelInfo,
    path: str,
    threshold: float | None,
    sample_images: Any,
    pixel_range: tuple[float, float] | None = None,
) -> Subject:
    find_part(model, path)
    reference, recorder = (working_copy(model, threshold, False) for _ in range(2))
    setattr(recorder, INFO_ATTRIBUTE, info)
    pictures = read_samples(sample_images, info.rule.channels, info.rule.pixel_type, pixel_range)
    calls = recorded_calls(recorder, path, info, pictures or {"a picture": picture_for(recorder)})
    return Subject(find_part(reference, path), path, with_repairs(info, reference), calls, [])


def standalone_part(part: Any, example: Any, threshold: float | None) -> Subject:
    if not isinstance(part, nn.Module):
        raise InputError(
            f"example_inputs go with a torch.nn.Module, not a {type(part).__name__}\n"
            '  For a part of a config\'s model, pass part="backbone" instead.'
        )
    info = ModelInfo(InputRule(), source={"live": True, "state_sha256": state_digest(part)})
    part = working_copy(part, threshold, False)
    return Subject(part, None, with_repairs(info, part), *varied_calls(part, example))


def export_part(
    subject: Subject,
    settings: ExportSettings,
    folder: Path,
    verify: bool,
    say: Callable[[str], None],
) -> Manifest:
    if is_quantized(subject.part):
        raise InputError(
            "a part is verified in fp32, and this one is quantized\n  Export the whole model."
        )
    tell(*(told := [*subject.info.notes, *subject.info.reference_notes]))
    say(f"tracing {subject.path or 'the part'}, and saving it as {settings.format}")
    manifest = _write(subject, subject.part, settings, folder)
    tell(*(note for note in manifest.notes if note not in told))
    if not verify:
        return concluded(manifest, folder, None)
    # The part has its threshold already.
    settings = replace(settings, score_threshold=None)
    twins = Twins(subject.part, manifest, settings, partial(_write, subject))
    return concluded(manifest, folder, subject.verify(folder, manifest, say, twins=twins))


def _write(subject: Subject, part: nn.Module, settings: ExportSettings, folder: Path) -> Manifest:
    passes = passes_for(settings)
    captured = capture_part(part, subject.calls, passes)
    signature = captured.signature
    format_for(settings).save(Draft(captured.graph, signature, subject.info.labels, passes), folder)

    names = [spec.name for spec in signature.inputs]
    arguments = [
        argument
        for argument in (*subject.calls[0].arguments, IMAGE_SIZES)
        if any(f"{name}_".startswith(f"{argument}_") for name in names)
    ]
    record = {"path": subject.path, "arguments": arguments, "multiples": captured.multiples}
    manifest = replace(new_manifest(folder, captured, subject.info, passes), part=record)
    manifest.write(folder)
    return manifest
