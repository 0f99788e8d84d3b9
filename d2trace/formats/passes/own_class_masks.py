"""Computes only the predicted class's mask, where the model computes all and then picks one."""

from torch import fx

from d2trace.capture.graph.editing import (
    add_constant,
    aten,
    calls,
    emit,
    is_call,
    pointwise_weights,
)
from d2trace.capture.graph.program import arguments_of
from d2trace.settings import ExportSettings


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    changed = False
    for pick in calls(module, aten.index.Tensor):
        conv, indices = pick.args
        if not is_call(conv, aten.conv2d.default) or len(indices) != 2 or None in indices:
            continue
        rows, classes = indices
        stored = pointwise_weights(module, conv)
        if stored is None or not _is_every_row(rows, conv):
            continue
        weight, bias = stored
        if any(u is not pick and u.target is not aten.sym_size.int for u in conv.users):
            continue
        if classes.meta["val"].ndim != 1:
            continue
        with module.graph.inserting_before(pick):
            filters = add_constant(module, "mask_filters", weight.flatten(1)[:, None].clone())
            offsets = add_constant(module, "mask_offsets", bias[:, None, None].clone())
            pixels = emit(module, aten.flatten.using_ints, arguments_of(conv)["input"], 2)
            own = emit(module, aten.index_select.default, filters, 0, classes)
            logits = emit(module, aten.bmm.default, own, pixels)
            sides = list(conv.meta["val"].shape[2:])
            logits = emit(
                module, aten.unflatten.int, emit(module, aten.select.int, logits, 1, 0), 1, sides
            )
            own = emit(module, aten.index_select.default, offsets, 0, classes)
            pick.replace_all_uses_with(emit(module, aten.add.Tensor, logits, own))
        changed = True
    return changed


def _is_every_row(rows: fx.Node, conv: fx.Node) -> bool:
    count, _, *sides = conv.meta["val"].shape
    fixed_sides = all(isinstance(side, int) for side in sides)
    same_count = str(rows.meta["val"].shape[0]) == str(count)
    return fixed_sides and is_call(rows, aten.arange.default) and same_count
