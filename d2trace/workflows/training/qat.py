"""Readies a detector for quantization-aware training, by torchao's PT2E."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from detectron2.modeling import Backbone
from torch import fx, nn

from d2trace.capture.quantized.simulate import is_quantized
from d2trace.errors import InputError, TraceError, first_line
from d2trace.formats.base import require_extra
from d2trace.models.copies import cpu_copy
from d2trace.models.running import info_of, network_input, run_network
from d2trace.symbolic.components import is_layers_and_tail
from d2trace.symbolic.part import TracedPart
from d2trace.symbolic.replace import replace_part, source_of
from d2trace.symbolic.swap import check_replaceable, find_part, part_paths, trace_part
from d2trace.symbolic.swapped import SwappedPart
from d2trace.symbolic.trace import symbolic_trace
from d2trace.tracing.torch_private import fuse, pytree
from d2trace.verify.samples import picture_for

# Poolers have no layers. The semantic head's group norms leave int8 nothing to gain.
_LEFT_IN_FLOAT = ("pooler", "box_predictor", "sem_seg_head")
_SMALLEST_IMAGE = 256  # or the last feature map has a side of 1, which torch.export would fix


def prepare_qat(
    model: nn.Module, paths: Iterable[str] | None = None, quantizer: Any = None
) -> list[str]:
    """Make the model's backbone and heads, or the parts at `paths`, round to int8 as they train.

    Batch norms are folded first. Build the optimizer afterwards: the parameters are new.
    `quantizer` is a torchao Quantizer; the default suits ONNX Runtime and OpenVINO. Returns the
    paths. If one part cannot be prepared, none is.
    """
    require_extra("qat", "torchao")
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e

    from d2trace.capture.quantized.quantizer import RuntimeQuantizer

    named = paths is not None
    if paths is None:
        paths = [p for p in part_paths(model) if not any(name in p for name in _LEFT_IN_FLOAT)]
    if not (paths := [paths] if isinstance(paths, str) else list(paths)):
        raise InputError("found no part to quantize\n  Name some with paths=[...].")
    for path in paths:
        part = find_part(model, path)
        check_replaceable(model, path)
        if is_quantized(part):
            raise InputError(f"{path} is quantized already\n  Name the other parts in paths=[...].")
    twin, prepared = cpu_copy(model).eval(), {}
    examples = _first_inputs(twin, paths)
    for path in paths:
        graph = _exported(twin, path, examples[path], strict=quantizer is not None)
        own = RuntimeQuantizer(
            predicts=not isinstance(source_of(twin.get_submodule(path)), Backbone)
        )
        if is_quantized(graph := prepare_qat_pt2e(graph, quantizer or own)):
            prepared[path] = graph
        elif named or (path == paths[-1] and not prepared):
            raise InputError(f"the quantizer takes no layer of {path}\n  Leave it out of paths.")
    for path, graph in prepared.items():
        device = next(find_part(model, path).parameters(), torch.empty(0)).device
        replace_part(model, path, graph.to(device))
    return list(prepared)


def _first_inputs(model: nn.Module, paths: list[str]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}

    def note(path: str, _part: nn.Module, args: Any) -> None:
        inputs.setdefault(path, args[0])

    hooks = [
        model.get_submodule(path).register_forward_pre_hook(functools.partial(note, path))
        for path in paths
    ]
    with torch.no_grad():
        run_network(model, network_input(model, picture_for(info_of(model).rule)))
    for hook in hooks:
        hook.remove()
    for path in set(paths) - set(inputs):
        raise InputError(f"{path} does not run when the model evaluates\n  Leave it out of paths.")
    return inputs


def _exported(model: nn.Module, path: str, example: Any, strict: bool) -> fx.GraphModule:
    """The part with its norms folded, as ATen operators for any batch and image size.

    A `strict` export is slower, and records the classes of layers, which most quantizers go by.
    """
    source = source_of(part := model.get_submodule(path))
    if is_layers_and_tail(type(source)):
        part = symbolic_trace(source.layers)
    elif isinstance(part, SwappedPart) or not isinstance(part, fx.GraphModule):
        part = trace_part(model, path)
    if isinstance(part, TracedPart) and part._graphs[True] is not part._graphs[False]:
        raise InputError(
            f"{path} computes other things in training than in evaluation, and a quantized graph "
            "has one form\n  Name the modules inside it in paths=[...], or leave it out."
        )
    per_box = path.startswith("roi_heads")
    least = _SMALLEST_IMAGE if isinstance(source, Backbone) else 2

    def blank(given: torch.Tensor) -> torch.Tensor:
        sides = [side if per_box else max(side, least) for side in given.shape[2:]]
        return given.new_zeros(2, given.shape[1], *sides)

    def free_axes(given: torch.Tensor) -> dict[int, Any]:
        return dict.fromkeys([0, *range(2, 2 if per_box else given.ndim)], torch.export.Dim.DYNAMIC)

    example = pytree.tree_map(blank, example)
    try:
        program = torch.export.export(
            fuse(part),
            (example,),
            dynamic_shapes=(pytree.tree_map(free_axes, example),),
            strict=strict,
        )
    except Exception as error:
        raise TraceError(
            f"torch.export cannot give {path} free sizes: {first_line(error)}\n"
            "  Leave it out of paths=[...], or use prepare_qat_fx."
        ) from error
    # Its guards would refuse sizes that the operators take, such as an empty batch.
    graph = program.module(check_guards=False)
    # Such as those of folded norms, whose gradients DDP would wait for.
    read = {node.target for node in graph.graph.find_nodes(op="get_attr") if node.users}
    for name, parameter in graph.named_parameters():
        parameter.requires_grad &= name in read
    return graph
