"""A loaded module, alone or in a wrapper, as the source of another artifact."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from d2trace.capture.captured import Captured
from d2trace.capture.detector.capture import blank_inputs, describe_output, probe_image
from d2trace.capture.detector.further import freed
from d2trace.capture.graph.exporting import name_inputs
from d2trace.capture.graph.shapes import fresh_size
from d2trace.capture.module.retracing import is_branch, loaded_in
from d2trace.capture.own_code.discovery import Activity, own_functions
from d2trace.capture.own_code.statefulness import check_forgetful
from d2trace.capture.scope import trace_graph
from d2trace.capture.transformed import make_traceable
from d2trace.capture.working_copy import working_copy
from d2trace.errors import InputError
from d2trace.models.info import ModelInfo
from d2trace.settings import MAX_SIDE, ExportSettings
from d2trace.signature import KNOWN_OUTPUTS, THRESHOLD_NAME, Signature


class Source(nn.Module):
    """Takes ownership of `model`. Its threshold is an attribute, as in a detectron2 head."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        ((self.path, detector),) = loaded_in(model).items()
        self.model, self.manifest = model, detector.manifest
        if "score" in self.manifest.thresholds:
            held, stored = detector.score_threshold, self.manifest.thresholds["score"]
            self.test_score_thresh = stored if held == stored else held.item()

    def settled(self) -> nn.Module:
        """The model, at the present threshold."""
        if "score" in self.manifest.thresholds:
            self.model.get_submodule(self.path).score_threshold = self.test_score_thresh
        return self.model

    def forward(self, image: np.ndarray, *side_inputs: np.ndarray) -> dict[str, Tensor]:
        """Of one image, which fills every slot of a batch."""
        batch = self.manifest.batch
        arrays = np.stack([image] * batch) if batch else image, *side_inputs
        result = _named(self.settled()(*(torch.from_numpy(one.copy()) for one in arrays)))
        return {name: value[0] for name, value in result.items()} if batch else result


class _Adapter(nn.Module):
    def __init__(
        self, model: nn.Module, signature: Signature, as_floats: bool, has_fixed_size: bool
    ) -> None:
        super().__init__()
        self.side_inputs = signature.side_inputs
        self.model, self.as_floats, self.has_fixed_size = model, as_floats, has_fixed_size

    def run(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        image, *others = given.values()
        image = image.float() if self.as_floats else image
        for axis in () if self.has_fixed_size else (-3, -2):
            image = image.narrow(axis, 0, fresh_size(image.shape[axis], 1, MAX_SIDE))
        for number, spec in enumerate(self.side_inputs):
            if spec.example and not self.has_fixed_size:
                others[number] = freed(spec, others[number], {})
        return _named(self.model(image, *others))


def _named(result: Any) -> dict[str, Tensor]:
    if not (isinstance(result, dict) and all(isinstance(v, Tensor) for v in result.values())):
        raise InputError(
            "convert needs a module that gives a dict of tensors, as the loaded one does\n"
            "  For any other, use d2trace.export(module, output, example_inputs=(image,))."
        )
    return dict(result)


def capture_source(source: Source, info: ModelInfo, settings: ExportSettings) -> Captured:
    """Traces a copy of `source`."""
    manifest, eager = source.manifest, Activity()
    signature = Signature.of(manifest, info.examples)
    copy = working_copy(source, settings.score_threshold, False)
    if own_code := own_functions(copy):
        probe = working_copy(copy, None, False)
        images = [probe_image(info, seed, manifest.static) for seed in range(3)]
        calls = [(one, *signature.side_examples(one).values()) for one in images]
        eager = check_forgetful(probe, own_code, lambda seed: probe(*calls[seed]))
    make_traceable(model := copy.settled())
    is_changed = has_own_code(source)
    as_floats = settings.for_accelerators and not is_changed
    adapter = _Adapter(model, signature, as_floats, not is_changed or bool(manifest.static))
    blanks, free_axes = blank_inputs(signature)
    name_inputs(adapter, list(blanks))
    captured = trace_graph(model, adapter, blanks, free_axes, settings, eager)
    graph, held = captured.graph, f"{copy.path.replace('.', '_')}_{THRESHOLD_NAME}".lstrip("_")
    graph.meta["helped"] = True  # the first capture may have been
    for node in graph.graph.find_nodes(op="get_attr"):
        if node.target == held != THRESHOLD_NAME:
            graph.register_buffer(THRESHOLD_NAME, getattr(graph, held))
            node.target = THRESHOLD_NAME
    limits = {name.removeprefix("fixed_"): value for name, value in manifest.thresholds.items()}
    limits |= {"score": copy.test_score_thresh} if "score" in manifest.thresholds else {}
    results = {name: node.meta["val"] for name, node in graph.graph.output_node().args[0].items()}
    return replace(
        captured,
        rewrites=sorted({*manifest.rewrites, *captured.rewrites}),
        own_code=is_changed or not manifest.threshold_only_filters,
        inputs=signature.inputs,
        describe=partial(describe_output, _rows(results, signature, bool(manifest.batch))),
        limits=limits,
        threshold_fixed_by=manifest.threshold_fixed_by,
    )


def has_own_code(source: Source) -> bool:
    return any(not is_branch(function) for function in own_functions(source))


def _rows(results: dict[str, Tensor], signature: Signature, is_batch: bool) -> dict[str, str]:
    """A wrapper's own output has a row for each detection if it is as long as the others."""
    lengths = {name: str(value.shape[: 1 + is_batch]) for name, value in results.items()}
    stock = {name for name in lengths if KNOWN_OUTPUTS.get(name, "?")[0] == "detection"}
    rows = {name: "detection" for name in lengths if lengths[name] in map(lengths.get, stock)}
    return rows | {spec.name: spec.per for spec in signature.outputs}
