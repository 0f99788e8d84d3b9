"""The detector that generated programs finish, and images that decide what it finds."""

import itertools

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import nn

MOST = 10
SIZES = [(48, 64), (64, 48), (40, 40), (33, 97), (121, 50), (96, 128), (35, 36)]
LEVELS = [(90, 140), (150, 215), (235, 256), (90, 256)]


class Stub(nn.Module):
    """Each of an image's first pixels is a detection if it is bright, and gives its score.

    `finish` returns the detections, an integer and a float. The numbers are outputs for the whole
    image, so that they show even where nothing is found.
    """

    def __init__(self):
        super().__init__()
        slots = torch.arange(MOST)
        self.register_buffer("slots", slots)
        self.register_buffer("gains", (0.97 + 0.029 * torch.sin(slots * 1.7 + 1)) / 255)  # no ties
        self.register_buffer("boxes", slots[:, None] * 2.0 + torch.tensor([0, 1, 5, 9]))
        self.register_buffer("classes", slots % 3)

    def forward(self, inputs):
        (one,) = inputs
        scores = one["image"][0, 0].index_select(0, self.slots) * self.gains
        rows = (scores > 0.3).nonzero()[:, 0]
        found = Instances((one["height"], one["width"]))
        found.pred_boxes = Boxes(self.boxes[rows])
        found.scores = scores[rows]
        found.pred_classes = self.classes[rows]
        found, whole, real = self.finish(found, one["height"], one["width"])
        whole, real = torch.zeros(1, dtype=torch.int64) + whole, torch.zeros(1) + real
        return [{"instances": found, "whole": whole, "real": real}]


def image_with(count, levels, size, rng):
    image = np.zeros((*size, 3), np.uint8)
    image[0, rng.permutation(MOST)[:count]] = rng.integers(*levels, (count, 1))
    return image


def sample():
    """One everyday image, chosen with no regard for the program."""
    return image_with(4, LEVELS[-1], SIZES[0], np.random.default_rng(0))


def images(seed=1):
    """Every count at every level of score and every size, shuffled."""
    rng = np.random.default_rng(seed)
    made = [image_with(*one, rng) for one in itertools.product(range(MOST + 1), LEVELS, SIZES)]
    return [made[n] for n in rng.permutation(len(made))]
