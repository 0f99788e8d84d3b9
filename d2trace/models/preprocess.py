"""What eager detectron2 makes of an image before the model sees it, with its own transforms.

Exports are compared with this, so it shares no code with the graph's resize.
"""

from typing import Any

import numpy as np
import torch

from d2trace.errors import InputError
from d2trace.examples import Arrays
from d2trace.models.further_inputs import InputDict, as_tensors, fixed_inputs
from d2trace.models.info import InputRule, ModelInfo


def eager_inputs(
    info: ModelInfo,
    image: np.ndarray,
    *,
    proposals: np.ndarray | None = None,
    inputs: Arrays | None = None,
) -> dict[str, Any]:
    """The dict that `DefaultPredictor`, or the config's test loader, gives the model for `image`.

    `image` is H x W x C, and RGB if C is 3. `proposals` are XYXY boxes in its pixels.
    The further `inputs` are passed on as they are.
    """
    from detectron2.data import detection_utils
    from detectron2.structures import BoxMode

    rule = info.rule
    if image.ndim != 3 or image.shape[2] != rule.channels:
        raise InputError(
            f"this model takes height x width x {rule.channels}, and the image is "
            f"{' x '.join(map(str, image.shape))}\n  Pass an image with as many channels."
        )
    pixels = image[:, :, ::-1] if rule.channels == 3 and rule.channel_order == "BGR" else image
    if rule.ranges or rule.channels > 4:  # Pillow has no such mode: detectron2 resizes floats
        pixels = pixels.astype(np.float32)
    transform = _resize_of(rule, pixels)
    resized = transform.apply_image(pixels)
    planes = np.array(resized.transpose(2, 0, 1), rule.dtype, order="C")
    entry = {"image": torch.from_numpy(planes), "height": image.shape[0], "width": image.shape[1]}
    if proposals is not None:
        entry.update(
            proposal_boxes=np.array(proposals, np.float32).reshape(-1, 4),
            proposal_objectness_logits=np.zeros(len(proposals)),
            proposal_bbox_mode=BoxMode.XYXY_ABS,
        )
        detection_utils.transform_proposals(
            entry, resized.shape[:2], transform, proposal_topk=info.proposal_limit
        )
    return InputDict(entry | fixed_inputs(info) | as_tensors(inputs or {}))


def _resize_of(rule: InputRule, pixels: np.ndarray) -> Any:
    from detectron2.data import transforms as T

    if rule.fixed_size:
        return T.Resize(rule.fixed_size).get_transform(pixels)
    transform = T.ResizeShortestEdge([rule.min_size] * 2, rule.max_size).get_transform(pixels)
    if isinstance(transform, T.ResizeTransform):  # Pillow refuses a side that rounds to zero
        transform.new_h, transform.new_w = max(transform.new_h, 1), max(transform.new_w, 1)
    return transform
