"""Finds each pixel's best label a few classes at a time. Enlarged to a 12-megapixel image all at
once, the scores of 54 classes take 2.6 GB, and runtimes copy them."""

import operator

from torch import fx

from d2trace.capture.graph.editing import aten, calls, emit, is_call, is_written_to
from d2trace.settings import ExportSettings

_GROUP = 8


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    changed = False
    for scores in calls(module, aten.select.int):
        enlarged = scores.args[0]
        readers = [user for user in scores.users if user.target is not aten.sym_size.int]
        if not (is_call(enlarged, aten.upsample_bilinear2d.vec) and scores.args[1:] == (0, 0)):
            continue
        count = enlarged.meta["val"].shape[1]
        only_labels = readers and all(
            is_call(one, aten.argmax.default) and one.args[1:] == (0,) for one in readers
        )
        is_plain = len(enlarged.users) == 1 and not is_written_to(enlarged.args[0])
        if only_labels and is_plain and isinstance(count, int) and count > 2 * _GROUP:
            with module.graph.inserting_before(enlarged):
                labels = _best_labels(module, enlarged, count)
            for reader in readers:
                reader.replace_all_uses_with(labels)
            changed = True
    return changed


def _best_labels(module: fx.GraphModule, enlarged: fx.Node, count: int) -> fx.Node:
    def best_from(start: int) -> tuple[fx.Node, fx.Node]:
        group = emit(module, aten.slice.Tensor, enlarged.args[0], 1, start, start + _GROUP)
        group = emit(module, enlarged.target, group, *enlarged.args[1:], **enlarged.kwargs)
        both = emit(module, aten.max.dim, emit(module, aten.select.int, group, 0, 0), 0)
        return emit(module, operator.getitem, both, 0), emit(module, operator.getitem, both, 1)

    best, labels = best_from(0)
    for start in range(_GROUP, count, _GROUP):
        scores, places = best_from(start)
        better = emit(
            module, aten.gt.Tensor, scores, best
        )  # of equals the first wins, as in argmax
        places = emit(module, aten.add.Tensor, places, start)
        labels = emit(module, aten.where.self, better, places, labels)
        best = emit(module, aten.maximum.default, best, scores)
    return labels
