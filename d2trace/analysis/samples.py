"""Running an eager detector on a picture, to watch what its layers do."""

import copy
import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from d2trace.models.info import INFO_ATTRIBUTE, InputRule
from d2trace.symbolic.swap import restore_parts

DEMO_PICTURE = Path(__file__).parents[1] / "demo" / "shapes.png"


def eager_copy(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    restore_parts(model)
    return model.eval()


def network_input(model: nn.Module, rgb: np.ndarray) -> torch.Tensor:
    """The CxHxW tensor that the model's test loader would make of a picture."""
    from detectron2.data.transforms import ResizeShortestEdge

    rule = getattr(getattr(model, INFO_ATTRIBUTE, None), "rule", InputRule())
    if rule.fixed_size:
        rgb = np.asarray(Image.fromarray(rgb).resize(rule.fixed_size[::-1]))
    elif rule.min_size:
        resize = ResizeShortestEdge(rule.min_size, rule.max_size or 1 << 30, "choice")
        rgb = resize.get_transform(rgb).apply_image(rgb)
    pixels = rgb[..., ::-1] if rule.channel_order == "BGR" else rgb
    return torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)


def run_network(model: nn.Module, image: torch.Tensor) -> Any:
    """Run a detector on one image, without pasting masks or rescaling where it can leave it out."""
    sample = {"image": image}
    if limit := getattr(getattr(model, INFO_ATTRIBUTE, None), "proposal_limit", None):
        sample["proposals"] = _proposals(int(image.shape[1]), int(image.shape[2]), limit)
    inference = getattr(model, "inference", None)
    if inference and "do_postprocess" in inspect.signature(inference).parameters:
        return inference([sample], do_postprocess=False)
    return model([sample])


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
