"""Gives out the masks of a query-based model as they are before it enlarges them.

That is exact where `masks` is a threshold on values that were only resized bilinearly, cut to the
image and chosen by row. The runtime then repeats those steps, one mask at a time.
"""

import operator
from typing import Any

import torch
from torch import fx

from d2trace.capture.graph.editing import aten, emit, is_call, is_written_to
from d2trace.capture.graph.program import arguments_of, fake_mode_of
from d2trace.settings import ExportSettings
from d2trace.tracing.torch_private import statically_known_true

_RESIZE = aten.upsample_bilinear2d.vec
_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout)
_ALONG_ONE_AXIS = (aten.index_select.default, aten.select.int, aten.slice.Tensor, aten.squeeze.dim)


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    output = module.graph.output_node()
    results: Any = output.args[0]
    if not isinstance(results, dict) or (test := _threshold(results.get("masks"))) is None:
        return False
    values, level, later = test
    if not (chain := _chain_to(values)) or (steps := _steps(chain)) is None:
        return False
    with module.graph.inserting_before(output):
        small = _rows_chosen(module, [*chain, *later])
        small = emit(module, aten.sub.Tensor, small, level) if level else small
        sizes = [emit(module, aten.full.default, [1], n, dtype=torch.int64) for n in steps]
        table = emit(module, aten.reshape.default, emit(module, aten.cat.default, sizes), [-1, 4])
    renamed = {"small_masks" if name == "masks" else name: node for name, node in results.items()}
    output.args = ({**renamed, "small_masks": small, "mask_steps": table},)
    return True


def _threshold(masks: Any) -> tuple[fx.Node, float, list[fx.Node]] | None:
    """The values and the level in `values > level`, and the calls from there to `masks`."""
    later: list[fx.Node] = []
    while masks is not None and _hands_on_binary(masks):
        later.insert(0, masks)
        masks = _input(masks)
    if not is_call(masks, aten.gt.Scalar) or any(map(is_written_to, [masks, *later])):
        return None
    values, level = masks.args
    if is_call(values, aten.sigmoid.default) and level == 0.5 and not is_written_to(values):
        return values.args[0], 0, later
    return (values, level, later) if isinstance(level, (int, float)) else None


def _hands_on_binary(node: fx.Node) -> bool:
    is_recast = is_call(node, *_CASTS) or (is_call(node, aten.gt.Scalar) and node.args[1] == 0.5)
    return (is_recast or _keeps_planes(node)) and _is_binary(_input(node))


def _is_binary(node: fx.Node) -> bool:
    return node.meta["val"].dtype == torch.bool or _hands_on_binary(node)


def _input(node: fx.Node) -> Any:
    source = node.args[0]
    return source.args[0] if is_call(source, aten.unbind.int) else source


def _chain_to(node: fx.Node) -> list[fx.Node]:
    """The calls from the first resize to `node`; none unless that resize at least doubles."""
    chain: list[fx.Node] = []
    while _is_resize(node) or _cut_axis(node) is not None or _keeps_planes(node):
        chain.insert(0, node)
        node = _input(node)
    while chain and chain[0].target is not _RESIZE:
        chain.pop(0)
    if not chain or any(map(is_written_to, [source := _input(chain[0]), *chain])):
        return []
    small, large = source.meta["val"], chain[0].meta["val"]
    doubles = all(statically_known_true(large.shape[n] >= 2 * small.shape[n]) for n in (-2, -1))
    # Resized zeros and ones often land right on the threshold.
    return chain if doubles and small.dtype == torch.float32 and not _is_binary(source) else []


def _is_resize(node: fx.Node) -> bool:
    return is_call(node, _RESIZE) and bool(node.args[1]) and not node.args[2]


def _cut_axis(node: fx.Node) -> int | None:
    """0 or 1, for a call that keeps the first rows or columns of each plane."""
    if not is_call(node, aten.slice.Tensor):
        return None
    call, rank = arguments_of(node), node.meta["val"].ndim
    axis = call["dim"] % rank - (rank - 2)
    return axis if axis >= 0 and call["start"] in (0, None) and call["step"] == 1 else None


def _keeps_planes(node: fx.Node) -> bool:
    """Whether the call only picks or arranges whole planes."""
    if node.op != "call_function" or not isinstance(node.meta.get("val"), torch.Tensor):
        return False
    if not node.args or not isinstance(node.args[0], fx.Node):
        return False
    if node.target is operator.getitem:
        return is_call(node.args[0], aten.unbind.int) and _before_planes(node.args[0], 0)
    if node.target in _ALONG_ONE_AXIS:
        return _before_planes(node, 0)
    if node.target is aten.unsqueeze.default:
        return _before_planes(node, 1)
    if node.target is aten.index.Tensor:
        indices: Any = node.args[1]
        leading = len(indices) <= _input(node).meta["val"].ndim - 2
        return leading and all(n is None or n.meta["val"].ndim == 1 for n in indices)
    if node.target is aten.expand.default:
        return list(arguments_of(node)["size"][-2:]) == [-1, -1]
    return node.target in (aten.clone.default, aten.contiguous.default)


def _before_planes(node: Any, added_axes: int) -> bool:
    rank = node.args[0].meta["val"].ndim + added_axes
    return arguments_of(node)["dim"] % rank < rank - 2


def _steps(chain: list[fx.Node]) -> list[Any] | None:
    """Four sizes for each resize: its own two, and the two that are kept of it."""
    steps: list[Any] = []
    for node in chain:
        if node.target is _RESIZE:
            steps += list(arguments_of(node)["output_size"]) * 2
        elif (axis := _cut_axis(node)) is not None and arguments_of(node)["end"] is not None:
            if steps[axis - 2] is not steps[axis - 4]:
                return None  # cut twice
            steps[axis - 2] = arguments_of(node)["end"]
    return steps


def _rows_chosen(module: fx.GraphModule, chain: list[fx.Node]) -> fx.Node:
    """The first resize's input, through those calls of `chain` that leave planes as they are."""
    small = _input(chain[0])
    plane = small.meta["val"].shape[-2:]
    for node in filter(_keeps_planes, chain):
        target, args, kwargs = node.target, node.args[1:], node.kwargs
        if target is operator.getitem:
            target, args = aten.select.int, (arguments_of(node.args[0])["dim"], *args)
        small = module.graph.call_function(target, (small, *args), kwargs)  # type: ignore[arg-type]
        with fake_mode_of(module):  # not computed anew, or the number of rows would be a new symbol
            small.meta["val"] = torch.empty(*node.meta["val"].shape[:-2], *plane)
    return small
