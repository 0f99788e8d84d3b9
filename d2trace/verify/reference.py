"""Eager detectron2 behind its own pre- and post-processing: what an export is compared with."""

from typing import Any

import numpy as np
import torch
from detectron2.data import detection_utils
from detectron2.data import transforms as T
from detectron2.structures import BoxMode
from torch import nn

from d2trace.capture.outputs import detection_outputs, image_outputs, instances_in
from d2trace.models.info import INFO_ATTRIBUTE, ModelInfo
from d2trace.runtime.detections import Detections


class Expected(Detections):
    """Detections, with the scores behind each choice of a best pixel or a best label."""

    scale = 1.0  # network pixels for each pixel of the image
    heatmaps: torch.Tensor | None = None
    semantic_logits: np.ndarray | None = None


class Reference:
    """Runs `model` as it is, outside every rewrite."""

    def __init__(self, model: nn.Module, info: ModelInfo | None = None) -> None:
        self.model, self.info = model, info or getattr(model, INFO_ATTRIBUTE)

    def __call__(
        self,
        image: np.ndarray,
        proposals: np.ndarray | None = None,
        jitter: tuple[int, float] | None = None,
    ) -> Expected:
        """`jitter` is a seed and a size, in grey levels, of noise to add to the resized image."""
        inputs = self.prepare(image, proposals)
        if jitter is not None:
            noise = torch.rand(
                inputs["image"].shape, generator=torch.Generator().manual_seed(jitter[0])
            )
            inputs["image"] = inputs["image"] + (2 * noise - 1) * jitter[1]
        scale = inputs["image"].shape[1] / image.shape[0]
        with torch.no_grad():
            (result,) = self.model([inputs])
        expected = self._read(result, image.shape[:2])
        expected.scale = scale
        return expected

    def prepare(self, image: np.ndarray, proposals: np.ndarray | None = None) -> dict[str, Any]:
        rule = self.info.rule
        pixels = image[:, :, ::-1] if rule.channel_order == "BGR" else image
        resize = T.Resize(rule.fixed_size) if rule.fixed_size else None
        resize = resize or T.ResizeShortestEdge([rule.min_size] * 2, rule.max_size)
        transform = resize.get_transform(pixels)
        if isinstance(transform, T.ResizeTransform):  # Pillow refuses a side that rounds to zero
            transform.new_h, transform.new_w = max(transform.new_h, 1), max(transform.new_w, 1)
        resized = transform.apply_image(pixels)
        inputs = {
            "image": torch.as_tensor(resized.astype("float32").transpose(2, 0, 1)),
            "height": image.shape[0],
            "width": image.shape[1],
        }
        if proposals is not None:
            inputs.update(
                proposal_boxes=np.array(proposals, np.float32).reshape(-1, 4),
                proposal_objectness_logits=np.zeros(len(proposals)),
                proposal_bbox_mode=BoxMode.XYXY_ABS,
            )
            detection_utils.transform_proposals(
                inputs, resized.shape[:2], transform, proposal_topk=self.info.proposal_limit
            )
        return inputs

    def _read(self, result: Any, size: Any) -> Expected:
        found = instances_in(result)
        tensors = {**({} if found is None else detection_outputs(found)), **image_outputs(result)}
        outputs = {name: value.cpu().numpy() for name, value in tensors.items()}
        if "panoptic" in outputs:
            areas = np.bincount(outputs["panoptic"].ravel())
            rows = [
                [s["id"], s["isthing"], s["category_id"], s.get("instance_id", -1)]
                + [areas[s["id"]] if s["id"] < len(areas) else 0]
                for s in result["panoptic_seg"][1]
            ]
            outputs["segments"] = np.array(rows, np.int64).reshape(-1, 5)
        expected = Expected(size, outputs, self.info.labels)
        if found is not None and found.has("pred_keypoint_heatmaps"):
            expected.heatmaps = found.pred_keypoint_heatmaps.cpu()
        if "semantic" in outputs:
            expected.semantic_logits = result["sem_seg"].cpu().numpy()
        return expected
