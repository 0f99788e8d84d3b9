"""Running an eager detector on a picture, to watch what its layers do."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from d2trace.models.info import INFO_ATTRIBUTE, InputRule, ModelInfo
from d2trace.models.preprocess import eager_inputs
from d2trace.runtime.depth import checked_range
from d2trace.runtime.images import read_image

DEMO_PICTURE = Path(__file__).parents[1] / "demo" / "shapes.png"


def _info(model: nn.Module) -> ModelInfo:
    return getattr(model, INFO_ATTRIBUTE, None) or ModelInfo(InputRule())


def picture_for(model: nn.Module, source: Any = None, pixel_range: Any = None) -> np.ndarray:
    """`source` with the model's channels, or the demo's picture with its own repeated as needed."""
    rule = _info(model).rule
    if source is not None:
        return read_image(
            source, rule.channels, dtype=rule.pixel_type, pixel_range=checked_range(pixel_range)
        )
    return rule.at_depth(read_image(DEMO_PICTURE)[:, :, np.arange(rule.channels) % 3])


def network_input(model: nn.Module, picture: np.ndarray) -> torch.Tensor:
    """The CxHxW tensor that the model's test loader would make of a picture."""
    return eager_inputs(_info(model), picture)["image"]


def run_network(model: nn.Module, *images: torch.Tensor) -> Any:
    """Run a detector on a batch, without pasting masks or rescaling where it can leave it out."""
    batch = []
    for image in images:
        height, width = map(int, image.shape[1:])
        batch.append({"image": image, "height": height, "width": width})
        if limit := _info(model).proposal_limit:
            batch[-1]["proposals"] = _proposals(height, width, limit)
    inference = getattr(model, "inference", None)
    if inference and "do_postprocess" in inspect.signature(inference).parameters:
        return inference(batch, do_postprocess=False)
    return model(batch)


def _proposals(height: int, width: int, count: int) -> Any:
    from detectron2.structures import Boxes, Instances

    share = torch.linspace(0.1, 1, count)
    boxes = Boxes(share[:, None] * torch.tensor([0.0, 0.0, width, height]))
    return Instances((height, width), proposal_boxes=boxes, objectness_logits=share)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in nested containers and in detectron2's structures."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    fields = getattr(value, "__dict__", {})
    held = fields.get("tensor", fields.get("_fields"))
    return [] if held is None else tensors_in(held)
