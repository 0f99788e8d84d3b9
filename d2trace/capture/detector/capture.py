"""Captures a whole detector as one graph of ATen operators."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from d2trace.capture.captured import Captured
from d2trace.capture.detector.adapter import Adapter, Observed
from d2trace.capture.detector.further import MAX_LENGTH, at_own_lengths, refuse_unread
from d2trace.capture.graph.exporting import name_inputs
from d2trace.capture.own_code.discovery import Activity, own_functions
from d2trace.capture.own_code.statefulness import check_forgetful
from d2trace.capture.scope import trace_graph
from d2trace.capture.threshold.constant import final_holders, limits_of
from d2trace.capture.transformed import make_traceable
from d2trace.capture.working_copy import working_copy
from d2trace.errors import TraceError
from d2trace.manifest import TensorSpec
from d2trace.models.further_inputs import call_model
from d2trace.models.info import ModelInfo
from d2trace.models.preprocess import eager_inputs
from d2trace.models.scenes import drawn_scene
from d2trace.settings import MAX_SIDE, ExportSettings
from d2trace.signature import IMAGE, KNOWN_OUTPUTS, PROPOSALS, Signature, as_keywords
from d2trace.tracing.source import own_place

_TRACED_SIZE = (34, 46)  # any will do: the model only ever sees symbols
_PROBE_SIZES = ((96, 400), (400, 112), (96, 400))  # narrow images are quick
_AXIS_LIMITS = {"height": (1, MAX_SIDE), "width": (1, MAX_SIDE), PROPOSALS: (0, 2**24)}


def inputs_of(info: ModelInfo, settings: ExportSettings) -> Signature:
    batch = [settings.batch] if settings.batch else []
    shape: list[int | str] = [*batch, *(settings.static or ("height", "width"))]
    specs = [TensorSpec(IMAGE, info.rule.pixel_type, [*shape, info.rule.channels], kind="image")]
    if info.proposal_limit is not None:
        specs.append(TensorSpec(PROPOSALS, "float32", [PROPOSALS, 4], kind="box"))
    return Signature((*specs, *info.further), (), asdict(info.rule), info.examples)


def capture(model: nn.Module, info: ModelInfo, settings: ExportSettings) -> Captured:
    """Traces a copy of `model`. If it cannot be with free axes in its further inputs, those keep
    the lengths of their examples."""
    try:
        return _capture(model, info, settings)
    except TraceError as error:
        if not (free := inputs_of(info, settings).free_axes()):
            raise
        place = f"\n{own_place(error.__cause__) or ''}".rstrip() if error.__cause__ else ""
    fixed = replace(info, further=tuple(map(at_own_lengths, info.further)))
    captured = _capture(model, fixed, settings)
    captured.notes.append(
        f"the model cannot be traced for any length of {', '.join(free)}, so the graph takes only "
        f"the lengths of the examples{place}"
    )
    return captured


def _capture(model: nn.Module, info: ModelInfo, settings: ExportSettings) -> Captured:
    signature, own_code = inputs_of(info, settings), own_functions(model)
    eager = _probe(model, info, settings, own_code) if own_code else Activity()

    def attempt(adjustable: bool) -> tuple[Observed, Captured]:
        copy = working_copy(model, settings.score_threshold, settings.features)
        make_traceable(copy)
        limits, adapter = limits_of(copy), Adapter(copy, info, settings, bool(own_code), adjustable)
        blanks, free_axes = blank_inputs(signature)
        name_inputs(adapter, list(blanks))
        traced = trace_graph(copy, adapter, blanks, free_axes, settings, eager)
        refuse_unread(traced.graph, signature.inputs, model)
        return adapter.observed(), replace(traced, limits=limits, own_code=bool(own_code))

    fixed_by = info.threshold_copy
    try:
        observed, captured = attempt(adjustable=not fixed_by)
    except TraceError as error:
        # Compiled code raises where it needs a real float. If that was all, a second try passes.
        if fixed_by or not (error.__cause__ and final_holders(model)):
            raise
        place = own_place(error.__cause__)
        fixed_by = f"needs its score threshold as a plain number\n{place or ''}".rstrip()
        observed, captured = attempt(adjustable=False)
    if fixed_by := fixed_by or observed.threshold_use:
        captured.notes.append(
            "the score threshold is fixed in this file, and another one needs another export: "
            f"the model {fixed_by}"
        )
    if own_code and (settings.batch or 1) > 1:
        captured.notes.append(
            "the model has code of its own, which may mix the images of a batch, so each image "
            "goes through the graph on its own"
        )
    describe = partial(describe_output, observed.per)
    return replace(
        captured, inputs=signature.inputs, describe=describe, threshold_fixed_by=fixed_by
    )


def _probe(
    model: nn.Module, info: ModelInfo, settings: ExportSettings, own_code: list[Any]
) -> Activity:
    """An eager run, for what a trace cannot see."""

    def make_inputs(seed: int) -> dict[str, Any]:
        image = probe_image(info, seed, settings.static if info.further else None)
        side_inputs = inputs_of(info, settings).side_examples(image)
        return eager_inputs(info, image, **as_keywords(side_inputs))

    copy = working_copy(model, settings.score_threshold, settings.features)
    return check_forgetful(copy, own_code, lambda seed: call_model(copy, [make_inputs(seed)]))


def probe_image(info: ModelInfo, seed: int, size: Any = None) -> np.ndarray:
    height, width = size or _PROBE_SIZES[seed]
    return info.rule.at_depth(drawn_scene(height, width, seed, info.rule.channels))


def blank_inputs(signature: Signature) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """A blank of each input and its free axes, by the name of the graph's parameter."""
    sizes = {"height": _TRACED_SIZE[0], "width": _TRACED_SIZE[1]}
    examples, free_axes = {}, {}
    for number, spec in enumerate(signature.inputs):
        name = f"input_{number}" if spec.example else spec.name  # a key may be any text
        shape = [sizes.get(size, 7) if isinstance(size, str) else size for size in spec.shape]
        examples[name] = torch.zeros(shape, dtype=getattr(torch, spec.dtype))
        free_axes[name] = {
            axis: (f"{name}_{axis}", 1, MAX_LENGTH)
            if spec.example
            else (label, *_AXIS_LIMITS[label])
            for axis, label in enumerate(spec.shape)
            if isinstance(label, str)
        }
    return examples, free_axes


def describe_output(rows: dict[str, str], name: str, value: torch.Tensor) -> TensorSpec:
    per, kind = KNOWN_OUTPUTS.get(name, (rows.get(name, "image"), "plain"))
    free = [f"{name}_{axis}" for axis in range(value.ndim)]
    if name == "masks" or kind == "label map":
        free[-2:] = "height", "width"
    if per != "image":
        free[0] = f"{per}s"
    shape = [size if isinstance(size, int) else label for size, label in zip(value.shape, free)]
    return TensorSpec(name, str(value.dtype).removeprefix("torch."), shape, per, kind)
