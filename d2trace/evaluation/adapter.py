"""An artifact in the place of a detectron2 model."""

from typing import Any

from torch import nn

from d2trace.errors import InputError
from d2trace.evaluation.instances import to_outputs
from d2trace.runtime.coco.results import check_size
from d2trace.runtime.predictor import Predictor


class ArtifactModel(nn.Module):
    """For `inference_on_dataset`: takes a test loader's batches, returns detectron2's outputs.

    It reads each `file_name` itself. The loader's `image` is already resized and may be BGR, and
    the graph does both on its own.
    """

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [self._run(entry) for entry in batched_inputs]

    def _run(self, entry: dict[str, Any]) -> dict[str, Any]:
        if "file_name" not in entry:
            raise InputError(
                'ArtifactModel needs "file_name" in each input\n'
                "  For pixels in memory, use to_outputs(predictor(rgb_array))."
            )
        proposals = None
        if "proposals" in entry:  # The loader has scaled them to the resized image.
            height, width = entry["proposals"].image_size
            boxes = entry["proposals"].proposal_boxes.clone()
            boxes.scale(entry["width"] / width, entry["height"] / height)
            proposals = boxes.tensor.cpu().numpy()
        found = self.predictor(entry["file_name"], proposals)
        check_size(entry, found.image_size, entry["file_name"])
        outputs = to_outputs(found)
        if "proposals" in outputs and not self.predictor.manifest.thresholds:
            del outputs["instances"]  # an RPN has no classes, and evaluators would score the first
        return outputs
