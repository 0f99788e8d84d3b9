"""Says where a graph meets a limit of accelerators, or is less static than was asked for."""

from torch import fx

from d2trace.capture.graph.editing import aten, is_call
from d2trace.capture.graph.shapes import upper_bound
from d2trace.settings import STATIC_PATCHES, ExportSettings

_TENSORRT_NMS = 5000


def accelerator_notes(graph: fx.GraphModule, settings: ExportSettings, own_code: bool) -> list[str]:
    if not settings.for_accelerators:
        return []
    notes, suppressions = [], filter(is_nms, graph.graph.nodes)
    sizes = [upper_bound(node.args[1].meta["val"].shape[0]) for node in suppressions]
    most = _TENSORRT_NMS + bool(settings.static and not own_code)  # the last is only padding
    if any(size is None or size > most for size in sizes):
        notes.append(
            f"an NMS here can get more than {_TENSORRT_NMS} boxes, and TensorRT looks only at the "
            f"best {_TENSORRT_NMS}; it may then miss the weakest detections of a crowded image"
        )
    if settings.quantized:
        notes.append("the model's own scales are kept; TensorRT takes them only if symmetric")
    if settings.static and varying_nodes(graph):
        cause = "the model has code of its own" if own_code else "its last steps select by value"
        notes.append(
            f"inputs and outputs have fixed shapes, but inner ones depend on the data, as {cause}; "
            "some accelerators refuse that"
        )
    if settings.static and not own_code and "keypoints" in graph.graph.output_node().args[0]:
        notes.append(
            f"a static graph looks for each keypoint in the {STATIC_PATCHES} most promising cells "
            "of its heat map; on a map with more peaks of about one height it may take another"
        )
    return notes


def is_nms(node: fx.Node) -> bool:
    """torchvision's, or the form that a format's pass has given it."""
    return str(node.target).endswith(".nms.default")


def varying_nodes(graph: fx.GraphModule) -> list[fx.Node]:
    """Those whose shape depends on data, other than an NMS and its padding."""

    def varies(node: fx.Node) -> bool:
        shape = getattr(node.meta.get("val"), "shape", ())
        return not all(isinstance(size, int) or size.node.expr.is_number for size in shape)

    def is_excused(node: fx.Node) -> bool:
        return is_nms(node) or is_call(node, aten.cat.default) and is_nms(node.args[0][0])

    return [node for node in graph.graph.nodes if varies(node) and not is_excused(node)]
