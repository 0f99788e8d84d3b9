"""Drops nodes that do nothing, results that nobody reads, and the weights only they used."""

from torch import fx

from d2trace.capture.graph.editing import aten, calls

_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout)
_COPIES_OF_CONSTANTS = (aten.detach_.default, aten.detach.default, aten.alias.default)


def apply(module: fx.GraphModule) -> bool:
    graph = module.graph
    for node in calls(module, aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    for node in calls(module, *_CASTS, *_COPIES_OF_CONSTANTS):
        source = node.args[0]
        copies = node.kwargs.get("copy") or any(flag is True for flag in node.args[2:])
        if source.meta["val"].dtype == node.meta["val"].dtype and not copies:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
    for node in calls(module, aten.lift_fresh_copy.default):
        node.target = aten.clone.default
    graph.eliminate_dead_code()
    used = {node.target for node in graph.find_nodes(op="get_attr")}
    for name, _ in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        if name not in used:
            delattr(module, name)
    return True
