"""The manifest of a new artifact: what it holds, and what it was made from."""

from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import Any

from torch import nn

from d2trace import __version__
from d2trace.capture.working_copy import threshold_holders
from d2trace.formats import get_format
from d2trace.formats.base import THRESHOLD_NAME
from d2trace.manifest import Manifest
from d2trace.models.info import ModelInfo
from d2trace.settings import ExportSettings


def new_manifest(
    format: str,
    precision: str,
    captured: Any,
    model: nn.Module,
    info: ModelInfo,
    options: ExportSettings,
) -> Manifest:
    thresholds = {}
    if hasattr(captured.graph, THRESHOLD_NAME):
        holder = vars(threshold_holders(model)[-1])
        found = {
            "score": holder["test_score_thresh"],
            "nms": holder.get("test_nms_thresh"),
            "max_detections": holder.get(
                "test_topk_per_image", holder.get("max_detections_per_image")
            ),
        }
        thresholds = {name: value for name, value in found.items() if value is not None}
    import detectron2

    versions = {"d2trace": __version__, "detectron2": detectron2.__version__}
    for name in ["torch", "torchvision", *get_format(format).libraries]:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Manifest(
        format,
        list(captured.signature.inputs),
        list(captured.signature.outputs),
        labels=info.labels,
        precision=precision,
        batch=options.batch,
        static=list(options.static) if options.static else None,
        preprocessing=asdict(info.rule),
        thresholds=thresholds,
        source={**info.source, "features": options.features},
        versions=versions,
        rewrites=captured.rewrites,
    )
