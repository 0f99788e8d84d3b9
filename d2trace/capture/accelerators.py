"""Says where a graph meets a limit of accelerators, or is less static than was asked for."""

from torch import fx

from d2trace.passes.varying import is_nms, varying_nodes
from d2trace.rewrites.keypoints import STATIC_PATCHES
from d2trace.settings import ExportSettings
from d2trace.torch_export.shapes import upper_bound

_TENSORRT_NMS = 5000


def accelerator_notes(graph: fx.GraphModule, settings: ExportSettings, own_code: bool) -> list[str]:
    if not settings.for_accelerators:
        return []
    notes, sizes = (
        [],
        [
            upper_bound(node.args[1].meta["val"].shape[0])
            for node in graph.graph.nodes
            if is_nms(node)
        ],
    )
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
