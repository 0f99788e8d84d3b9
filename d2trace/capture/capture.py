"""Captures a whole detector as one tuned graph of ATen operators."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import fx, nn

from d2trace.capture.accelerators import accelerator_notes
from d2trace.capture.adapter import Adapter
from d2trace.capture.memory import check_forgetful
from d2trace.capture.own_code import Activity, own_functions
from d2trace.capture.scope import Traced, trace_graph
from d2trace.capture.threshold import AdjustableThreshold, limits_of
from d2trace.capture.transformed import make_traceable
from d2trace.capture.working_copy import working_copy
from d2trace.errors import TraceError
from d2trace.manifest import TensorSpec
from d2trace.models.info import ModelInfo
from d2trace.models.preprocess import eager_inputs
from d2trace.models.scenes import drawn_scene
from d2trace.passes.pipeline import run_passes
from d2trace.passes.runner import PassRunner
from d2trace.settings import MAX_SIDE, ExportSettings
from d2trace.signature import IMAGE, KNOWN_OUTPUTS, PROPOSALS, THRESHOLD_NAME, Signature
from d2trace.tracing.source import own_place

_TRACED_SIZE = (34, 46)  # any will do: the model only ever sees symbols
_PROBE_SIZES = ((96, 400), (400, 112), (96, 400))  # narrow images are quick
_AXIS_LIMITS = {"height": (1, MAX_SIDE), "width": (1, MAX_SIDE), PROPOSALS: (0, 2**24)}


@dataclass(frozen=True)
class Captured:
    """`notes` says where the graph offers less than was asked for."""

    graph: fx.GraphModule
    signature: Signature
    thresholds: dict[str, float]
    rewrites: list[str]
    branches: list[dict[str, Any]]
    notes: list[str]
    _: KW_ONLY
    threshold_fixed_by: str | None = None
    threshold_only_filters: bool = False


def inputs_of(info: ModelInfo, settings: ExportSettings) -> Signature:
    batch = [settings.batch] if settings.batch else []
    shape: list[int | str] = [*batch, *(settings.static or ("height", "width"))]
    specs = [TensorSpec(IMAGE, info.rule.pixel_type, [*shape, info.rule.channels], kind="image")]
    if info.proposal_limit is not None:
        specs.append(TensorSpec(PROPOSALS, "float32", [PROPOSALS, 4], kind="box"))
    return Signature(tuple(specs))


def capture(model: nn.Module, info: ModelInfo, passes: PassRunner) -> Captured:
    """Traces a copy of `model`, and runs the "graph" passes on the result."""
    settings = passes.settings
    signature = inputs_of(info, settings)
    own_code = own_functions(model)
    eager = _probe(model, info, settings, own_code) if own_code else Activity()

    thresholds = {}

    def attempt(adjustable: bool) -> tuple[Adapter, Traced]:
        copy = working_copy(model, settings.score_threshold, settings.features)
        make_traceable(copy)
        thresholds.update({kind: limits_of(copy, kind) for kind in (True, False)})
        adapter = Adapter(copy, info, settings, bool(own_code), adjustable)
        return adapter, trace_graph(copy, adapter, *_examples(signature), settings, eager)

    fixed_by = info.threshold_copy
    try:
        adapter, traced = attempt(adjustable=not fixed_by)
    except TraceError as error:
        if AdjustableThreshold.__name__ not in f"{error} {error.__cause__}":
            raise
        place = own_place(error.__cause__) if error.__cause__ else None
        fixed_by = f"needs its score threshold as a plain number\n{place or ''}".rstrip()
        adapter, traced = attempt(adjustable=False)
    graph = traced.graph
    passes.run("capture", traced.tunings)
    run_passes(graph, passes)

    findings, notes = (
        adapter.findings(),
        [*traced.notes, *accelerator_notes(graph, settings, bool(own_code))],
    )
    notes += graph.meta.pop("notes", ())  # of the passes
    if fixed_by := fixed_by or findings.threshold_use:
        notes.append(
            "the score threshold is fixed in this file, and another one needs another export: "
            f"the model {fixed_by}"
        )
    if own_code and (settings.batch or 1) > 1:
        notes.append(
            "the model has code of its own, which may mix the images of a batch, so each image "
            "goes through the graph on its own"
        )
    (results,) = graph.graph.output_node().args
    outputs = [
        _describe(name, node.meta["val"], findings.per.get(name, "image"))
        for name, node in results.items()
    ]
    adjustable = hasattr(graph, THRESHOLD_NAME) and not fixed_by
    signature = Signature(signature.inputs, tuple(outputs))
    # Past the threshold, a stock detector treats each detection alone, or by those with more score.
    only_filters = not own_code and "panoptic" not in results
    return Captured(
        graph,
        signature,
        thresholds[adjustable],
        traced.rewrites,
        traced.branches,
        notes,
        threshold_fixed_by=fixed_by,
        threshold_only_filters=only_filters,
    )


def _probe(
    model: nn.Module, info: ModelInfo, settings: ExportSettings, own_code: list[Any]
) -> Activity:
    """An eager run, for what a trace cannot see."""

    def make_inputs(seed: int) -> dict[str, Any]:
        image = info.rule.at_depth(drawn_scene(*_PROBE_SIZES[seed], seed, info.rule.channels))
        return eager_inputs(info, image, **inputs_of(info, settings).side_examples(image))

    copy = working_copy(model, settings.score_threshold, settings.features)
    return check_forgetful(copy, own_code, lambda seed: copy([make_inputs(seed)]))


def _examples(signature: Signature) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """A blank of each input, and its free axes."""
    sizes = {"height": _TRACED_SIZE[0], "width": _TRACED_SIZE[1], PROPOSALS: 7}
    examples, free_axes = {}, {}
    for spec in signature.inputs:
        shape = [sizes[size] if isinstance(size, str) else size for size in spec.shape]
        examples[spec.name] = torch.zeros(shape, dtype=getattr(torch, spec.dtype))
        free_axes[spec.name] = {
            axis: (label, *_AXIS_LIMITS[label])
            for axis, label in enumerate(spec.shape)
            if isinstance(label, str)
        }
    return examples, free_axes


def _describe(name: str, value: torch.Tensor, per: str) -> TensorSpec:
    per, kind = KNOWN_OUTPUTS.get(name, (per, "plain"))
    free = [f"{name}_{axis}" for axis in range(value.ndim)]
    if name == "masks" or kind == "label map":
        free[-2:] = "height", "width"
    if per != "image":
        free[0] = f"{per}s"
    shape = [size if isinstance(size, int) else label for size, label in zip(value.shape, free)]
    return TensorSpec(name, str(value.dtype).removeprefix("torch."), shape, per, kind)
