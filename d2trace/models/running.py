"""Running an eager detector on a picture, to watch what its layers do."""

import inspect
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from d2trace.models.further_inputs import InputDict, fixed_inputs, run_with_examples
from d2trace.models.info import INFO_ATTRIBUTE, InputRule, ModelInfo
from d2trace.models.preprocess import eager_inputs


def info_of(model: nn.Module) -> ModelInfo:
    return getattr(model, INFO_ATTRIBUTE, None) or ModelInfo(InputRule())


def network_input(model: nn.Module, picture: np.ndarray) -> torch.Tensor:
    """The CxHxW tensor that the model's test loader would make of a picture."""
    return eager_inputs(info_of(model), picture)["image"]


def run_network(model: nn.Module, *images: torch.Tensor) -> Any:
    """Run a detector on a batch, without pasting masks or rescaling where it can leave it out."""
    examples = info_of(model).examples or {}
    return run_with_examples(examples, images[0].shape[1:], partial(_run, model, images))


def _run(model: nn.Module, images: Any, tensors: dict[str, torch.Tensor]) -> Any:
    batch = []
    for image in images:
        height, width = map(int, image.shape[1:])
        batch.append({"image": image, "height": height, "width": width})
        batch[-1] = InputDict(batch[-1] | fixed_inputs(info_of(model)) | tensors)
        if limit := info_of(model).proposal_limit:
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
