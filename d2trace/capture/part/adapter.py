"""A part behind named tensors whose sizes have no example value."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from d2trace.capture.detector.outputs import named_tensors
from d2trace.capture.graph.exporting import name_inputs
from d2trace.capture.graph.shapes import fresh_size, size_tensor
from d2trace.capture.part.arguments import IMAGE_INDEX, IMAGE_SIZES, Call, is_per_image, rebuilt
from d2trace.capture.part.axes import BATCH
from d2trace.capture.rewrites.selection import indices_of
from d2trace.errors import TraceError
from d2trace.manifest import TensorSpec
from d2trace.models.structures import Boxes, ImageList, Instances, ROIPooler
from d2trace.settings import MAX_SIDE
from d2trace.signature import GATHERED, POSITION
from d2trace.symbolic.replace import source_of
from d2trace.symbolic.tracer import components
from d2trace.tracing.probes import assert_fx_safe


def axis_limits(label: str, multiple: int = 1) -> tuple[int, int]:
    return (0, 2**24) if label.endswith("rows") else (multiple, MAX_SIDE)


def loops_over_images(part: nn.Module, call: Call) -> bool:
    """Python loops over a list of images, and so must the graph, unless rows never meet."""
    cls = type(source_of(part))
    listed = any(is_per_image(v) or isinstance(v, ImageList) for v in call.leaves().values())
    return (
        listed and cls.forward is not ROIPooler.forward and not components().is_layers_and_tail(cls)
    )


def outputs_of(result: Any) -> dict[str, Tensor]:
    """Of a call with one image."""
    if isinstance(result, tuple):  # RPN and heads add a dict of losses, empty in inference
        full = [
            item for item in result if not (item is None or isinstance(item, dict) and not item)
        ]
        result = full[0] if len(full) == 1 else result
    if is_per_image(result):
        first = result[0]
        result = first.get_fields() if isinstance(first, Instances) else {"boxes": first}
    members = result if isinstance(result, Mapping) else {"output": result}
    return {k: v for key, value in members.items() for k, v in named_tensors(str(key), value)}


class PartAdapter(nn.Module):
    """Takes ownership of `part`. `multiples` says what some free axes must be multiples of.

    If `inputs` has a position, a call is one step of a loop: it runs that image, and adds the
    results to those gathered so far.
    """

    def __init__(
        self, part: nn.Module, call: Call, inputs: list[TensorSpec], multiples: dict[str, int]
    ) -> None:
        super().__init__()
        self.model, self.inputs, self.multiples = part, inputs, multiples
        self.example = lambda: call  # torch.export would take its tensors for constants
        name_inputs(self, [spec.name for spec in inputs])

    def run(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        sizes: dict[str, Any] = {}
        tensors = {spec.name: self._freed(spec, given[spec.name], sizes) for spec in self.inputs}
        indices = {name: one for name, one in tensors.items() if name.endswith(f"_{IMAGE_INDEX}")}
        for name, index in indices.items():
            stray = torch.cat([(index < 0) | (index >= sizes.get(BATCH, 1)), torch.zeros(1) > 0])
            assert_fx_safe(stray.sum() == 0, f"{name} names an image that is not in the batch")
        if POSITION in tensors:
            return self._step(tensors, indices)

        call = rebuilt(self.example(), tensors, image_size=None)
        for name, value in call.leaves().items():
            if is_per_image(value) and isinstance(value[0], Boxes):
                value[0].image_index = indices[f"{name}_{IMAGE_INDEX}"]
        lists = [value[0] for value in call.leaves().values() if is_per_image(value)]
        before = [tensor for item in lists for tensor in outputs_of([item]).values()]
        outputs = outputs_of(call.run(self.model))
        return {k: v for k, v in outputs.items() if not any(v is old for old in before)}

    def _freed(self, spec: TensorSpec, tensor: Tensor, sizes: dict[str, Any]) -> Tensor:
        for axis, label in enumerate(spec.shape):
            if isinstance(label, int):
                continue
            # As a tensor, or the tracer would learn the example's size.
            length = size_tensor(tensor.shape[axis], torch.int64)
            multiple, (low, high) = self.multiples.get(label, 1), axis_limits(label)
            if label in sizes:
                same = length == size_tensor(sizes[label], torch.int64)
                assert_fx_safe(same, f"the inputs differ in {label}")
            elif multiple > 1:
                count = torch.div(length, multiple, rounding_mode="floor")
                fits = count * multiple == length
                assert_fx_safe(fits, f"the {label} must be a multiple of {multiple}")
                sizes[label] = multiple * fresh_size(count, low, high // multiple)
            else:
                sizes[label] = fresh_size(length, low, high)
            tensor = tensor.narrow(axis, 0, sizes[label])
        return tensor

    def _step(self, tensors: dict[str, Tensor], indices: dict[str, Tensor]) -> dict[str, Tensor]:
        position = tensors[POSITION]
        first_axes = {spec.name: spec.shape[0] for spec in self.inputs if spec.shape}
        chosen = {first_axes[name]: indices_of(one == position) for name, one in indices.items()}
        chosen[BATCH] = position[None]
        own = {
            name: one.index_select(0, chosen[axis])
            if (axis := first_axes.get(name)) in chosen
            else one
            for name, one in tensors.items()
        }
        size = None
        if IMAGE_SIZES in own:
            size = tuple(fresh_size(own[IMAGE_SIZES][0, side], 1, MAX_SIDE) for side in (0, 1))
        result = rebuilt(self.example(), own, size).run(self.model)
        outputs = step_outputs(result, position)
        gathered = [tensors[name] for name in tensors if name.startswith(GATHERED)]
        if len(gathered) != len(outputs):
            raise TraceError(
                f"the part gives other outputs when it is traced: {', '.join(outputs)}\n"
                "  Make it return the same fields for every input."
            )
        return {name: torch.cat([old, outputs[name]]) for name, old in zip(outputs, gathered)}


def step_outputs(result: Any, position: Tensor) -> dict[str, Tensor]:
    outputs = outputs_of(result)
    if is_per_image(result[0] if isinstance(result, tuple) else result):
        count = next(iter(outputs.values())).shape[0]
        # Not a sum with zeros: OpenVINO makes one row of that where there are none.
        outputs[IMAGE_INDEX] = position[None].index_select(0, torch.zeros(count).long())
    return outputs
