"""Which nodes of a graph may run in int8. Box decoding, pooling and NMS are never among them."""

from collections.abc import Sequence
from typing import NamedTuple


class Operation(NamedTuple):
    """`kind` is "layer" (it has weights), "relu", "between" (sums, pooling, upsampling) or "other".

    `sources` names the operations that its data comes from, constants and sizes left out.
    """

    name: str
    kind: str
    sources: Sequence[str]


def hidden_layers(operations: Sequence[Operation]) -> set[str]:
    """Layers that lead to another layer or a ReLU, and what lies between them.

    The last layers, which give scores and box offsets, stay in float.
    """
    network: dict[str, Operation] = {}
    for operation in operations:
        inside = bool(operation.sources) and all(name in network for name in operation.sources)
        if operation.kind == "layer" or (operation.kind != "other" and inside):
            network[operation.name] = operation
    hidden: set[str] = set()
    for operation in reversed(network.values()):
        if operation.kind == "relu":
            hidden.add(operation.name)
        if operation.kind == "layer" or operation.name in hidden:
            hidden.update(name for name in operation.sources if name in network)
    return hidden
