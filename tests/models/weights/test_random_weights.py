"""Random weights give a model something to find, so that its export can be verified."""

import numpy as np
import pytest
import torch
from torch import nn

from d2trace.manifest import Labels
from d2trace.models.info import InputRule, ModelInfo
from d2trace.models.weights.random_weights import initialise


class SureQueries(nn.Module):
    """Its queries only choose where to look, and a segment needs a high score."""

    def __init__(self):
        super().__init__()
        self.pixels, self.look = nn.Conv2d(3, 16, 16, 16), nn.MultiheadAttention(16, 1)
        self.queries, self.level_embed = nn.Embedding(12, 16), nn.Embedding(1, 16)
        self.class_embed = nn.Linear(16, 100)
        nn.init.normal_(self.queries.weight, std=0.01)

    def forward(self, inputs):
        pixels = self.pixels(inputs[0]["image"][None] - 128.0)[0].flatten(1).T
        seen = self.look(self.queries.weight, pixels, pixels + self.level_embed.weight)[0]
        seen = nn.functional.layer_norm(seen, [16])
        scores = self.class_embed(seen[None])[0].softmax(1)
        masks = (seen @ pixels.T).softmax(0).view(12, 12, 12)
        segments = [{"category_id": row.argmax()} for row in scores if row.max() > 0.8]
        labels = torch.einsum("qc,qhw->chw", scores, masks)
        return [{"sem_seg": labels, "panoptic_seg": (masks.argmax(0), segments)}]


class FaintMasks(SureQueries):
    """A segment needs pixels at which one mask stands out, and the masks start out faint."""

    def __init__(self):
        super().__init__()
        self.mask_norm = nn.BatchNorm2d(1)
        nn.init.constant_(self.mask_norm.weight, 0.01)

    def forward(self, inputs):
        pixels = self.pixels(inputs[0]["image"][None] - 128.0)[0]
        masks = self.mask_norm(pixels[:, None])[:, 0].softmax(0)
        segments = [{"category_id": 0} for mask in masks if mask.max() > 0.4]
        return [{"sem_seg": masks, "panoptic_seg": (masks.argmax(0), segments)}]


@pytest.mark.parametrize("kind", [SureQueries, FaintMasks])
def test_queries_differ_and_one_is_sure(kind):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        initialise(model := kind(), ModelInfo(InputRule("RGB"), Labels()))
        cells = np.random.default_rng(0).integers(0, 256, (3, 6, 6)).repeat(32, 1).repeat(32, 2)
        (result,) = model([{"image": torch.from_numpy(cells).float()}])
    assert len(result["sem_seg"].argmax(0).unique()) > 1 and result["panoptic_seg"][1]
