"""Turns in-place operators into plain ones wherever nothing can see the difference.

A graph with none left can go to ONNX as it is, which saves tracing it a second time.
"""

from torch import fx

from d2trace.capture.graph.editing import aten, calls
from d2trace.capture.graph.program import returns_view, writes_in_place
from d2trace.formats.onnx.view_writes import gives_truths, has_one_dtype, remove_writes
from d2trace.settings import ExportSettings


def apply(module: fx.GraphModule, _settings: ExportSettings) -> bool:
    changed = module.meta.get("helped", False) and remove_writes(module)
    position = {node: index for index, node in enumerate(module.graph.nodes)}
    for node in filter(writes_in_place, list(position)):
        packet, overload = node.target.__name__.split(".")
        plain = getattr(getattr(aten, packet.rstrip("_"), None), overload, None)
        if plain is None or packet == "copy_" or gives_truths(node) or not has_one_dtype(node):
            continue
        owner = node.args[0]
        while returns_view(owner):
            owner = owner.args[0]
        if owner.op == "call_function" and not _read_later(owner, node, position):
            node.target, changed = plain, True
    if not any(map(writes_in_place, module.graph.nodes)):  # a copy is now as good as a view
        for node in calls(module, aten.to.dtype):
            node.target, node.args = aten._to_copy.default, node.args[:1]
            node.kwargs = {"dtype": node.meta["val"].dtype}
    return changed


def _read_later(tensor: fx.Node, write: fx.Node, position: dict[fx.Node, int]) -> bool:
    return any(
        position[user] > position[write]
        or (returns_view(user) and _read_later(user, write, position))
        for user in tensor.users
        if user is not write and user.target is not aten.sym_size.int
    )
