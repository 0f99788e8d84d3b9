"""A slice of `Instances` shares memory with the whole. In the graph it is a copy."""

import torch
from torch import fx

from d2trace.capture.own_code.findings import findings_now
from d2trace.tracing.source import own_place
from d2trace.tracing.state import tensors_in

_library = torch.library.Library("d2trace", "FRAGMENT")
_library.define("copy_of_view(Tensor copy, Tensor whole, str place) -> ()")
_library.impl("copy_of_view", lambda *_: None, "CompositeExplicitAutograd")
COPY_OF_VIEW = torch.ops.d2trace.copy_of_view.default
torch.fx.node.has_side_effect(COPY_OF_VIEW)


def note_views(copies: object, wholes: object) -> None:
    """Only the model's own code could tell the difference."""
    if findings_now() is not None:
        for copy, whole in zip(tensors_in(copies), tensors_in(wholes)):
            COPY_OF_VIEW(copy, whole, str(own_place() or ""))


def take_views(graph: fx.Graph) -> list[tuple[fx.Node, fx.Node, str]]:
    """Each copy, its whole and the model's line. Their markers leave the graph."""
    markers = graph.find_nodes(op="call_function", target=COPY_OF_VIEW)
    views = [marker.args for marker in markers]
    for marker in markers:
        graph.erase_node(marker)
    return views
