"""The further tensors of a whole model, on their way from the graph's inputs to the model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from d2trace.capture.graph.editing import aten
from d2trace.capture.graph.shapes import fresh_size, size_tensor
from d2trace.errors import InputError
from d2trace.manifest import TensorSpec
from d2trace.models.further_inputs import HELD, held_tensors
from d2trace.signature import RESIZED_SIDES, SIDES
from d2trace.tracing.probes import assert_fx_safe

MAX_LENGTH = 2**24


def freed(spec: TensorSpec, tensor: Tensor, sizes: dict[str, Any]) -> Tensor:
    """A copy whose named axes have the symbols in `sizes`, or new ones. The graph checks them."""
    for axis, label in enumerate(spec.shape):
        if isinstance(label, int):
            continue
        # As a tensor, or the tracer would learn the example's size.
        length, which = size_tensor(tensor.shape[axis], torch.int64), f"axis {axis} of {spec.name}"
        if label in sizes:
            same = length == size_tensor(sizes[label], torch.int64)
            assert_fx_safe(same, f"{which} must have the length {label}")
        else:
            least = spec.least(label)
            assert_fx_safe(length >= least, f"{which} must have a length of {least} or more")
            sizes[label] = fresh_size(length, least, MAX_LENGTH)
        tensor = tensor.narrow(axis, 0, sizes[label])
    return tensor.clone(memory_format=torch.contiguous_format)


def at_own_lengths(spec: TensorSpec) -> TensorSpec:
    """With the example's length for each axis that does not follow the image."""
    assert spec.example is not None
    lengths = zip(spec.shape, spec.example.shape)
    shape = [axis if axis in (*SIDES, *RESIZED_SIDES) else length for axis, length in lengths]
    return replace(spec, shape=shape, example=replace(spec.example, least={}))


def refuse_unread(module: fx.GraphModule, specs: Sequence[TensorSpec], model: nn.Module) -> None:
    for spec, node in zip(specs, module.graph.find_nodes(op="placeholder")):
        if not spec.example or _is_read(node):
            continue
        advice = "Check its spelling, or leave it out."
        if not spec.name.startswith(HELD) and held_tensors(model, spec.name):
            advice = f"For the tensor that the model holds, write {HELD}{spec.name}"
        raise InputError(f"the model never reads the input {spec.name!r}\n  {advice}")


def _is_read(node: fx.Node) -> bool:
    """Whether anything uses the copy that `freed` makes."""
    if node.target is aten.clone.default:
        return bool(node.users)
    return any(_is_read(user) for user in node.users if isinstance(user.meta.get("val"), Tensor))
