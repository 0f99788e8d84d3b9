"""Running an eager detector on a picture, to watch what its layers do."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import nn

from d2trace.examples import stretched
from d2trace.models.further_inputs import InputDict, as_tensors, fixed_inputs
from d2trace.models.info import INFO_ATTRIBUTE, InputRule, ModelInfo
from d2trace.models.named_devices import while_running
from d2trace.models.preprocess import eager_inputs
from d2trace.signature import RESIZED_SIDES, SIDES


def info_of(model: nn.Module) -> ModelInfo:
    return getattr(model, INFO_ATTRIBUTE, None) or ModelInfo(InputRule())


def network_input(model: nn.Module, picture: np.ndarray) -> torch.Tensor:
    """The CxHxW tensor that the model's test loader would make of a picture."""
    return eager_inputs(info_of(model), picture)["image"]


def run_network(model: nn.Module, *images: torch.Tensor) -> Any:
    """Run a detector on a batch, without pasting masks or rescaling where it can leave it out."""
    batch = []
    for image in images:
        height, width = map(int, image.shape[1:])
        batch.append({"image": image, "height": height, "width": width})
        batch[-1] = InputDict(
            batch[-1] | fixed_inputs(info_of(model)) | _further(model, height, width)
        )
        if limit := info_of(model).proposal_limit:
            batch[-1]["proposals"] = _proposals(height, width, limit)
    inference = getattr(model, "inference", None)
    with while_running(model):
        if inference and "do_postprocess" in inspect.signature(inference).parameters:
            return inference(batch, do_postprocess=False)
        return model(batch)


def _further(model: nn.Module, height: int, width: int) -> dict[str, torch.Tensor]:
    """The examples. Those that are known to follow the image are stretched to it."""
    examples = dict(info_of(model).examples or {})
    sides: dict[Any, int] = dict(zip((*SIDES, *RESIZED_SIDES), (height, width) * 2))
    for spec in info_of(model).further:
        lengths = zip(spec.shape, examples[spec.name].shape)
        examples[spec.name] = stretched(examples[spec.name], [sides.get(*one) for one in lengths])
    return as_tensors(examples)


def _proposals(height: int, width: int, count: int) -> Any:
    from detectron2.structures import Boxes, Instances

    share = torch.linspace(0.1, 1, count)
    boxes = Boxes(share[:, None] * torch.tensor([0.0, 0.0, width, height]))
    return Instances((height, width), proposal_boxes=boxes, objectness_logits=share)
