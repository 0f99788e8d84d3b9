"""A small detector for each kind of tensor that a model takes besides its image."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from d2trace.models.info import InputRule
from tests.capture.own_code.models import Spots, built


class Prior(Spots):
    """A table with an entry for each class."""

    def finish(self, found, one):
        found.scores = found.scores * one["prior"][found.pred_classes]
        return found


class Fused(Spots):
    """A map as a further channel of the resized image."""

    def detect(self, one):
        planes = torch.cat([one["image"].float(), one["depth"][None] * 255])
        return super().detect({**one, "image": planes})


class LookedUp(Spots):
    """A map of the image as it was given, which would also run with a larger one."""

    def finish(self, found, one):
        found.distance = one["depth"][one["height"] - 1, one["width"] - 1] * found.scores
        return found


class Stretched(Spots):
    """A map of any size."""

    def detect(self, one):
        depth = F.interpolate(one["depth"][None, None], one["image"].shape[1:], mode="bilinear")
        return super().detect({**one, "image": one["image"] * (0.8 + depth[0] / 5)})


class Words(Spots):
    """Gives each detection the class of the nearest embedding."""

    def finish(self, found, one):
        corners = found.pred_boxes.tensor
        vectors = torch.sin(corners * torch.tensor([0.9, 0.4, 0.23, 1.7]) + 1)
        likeness, found.pred_classes = self.logits(vectors, one).max(1)
        found.scores = found.scores * likeness.sigmoid()
        return found

    def logits(self, vectors, one):
        return vectors @ F.normalize(one["words"], dim=1).T


class WordsWithBiases(Words):
    def logits(self, vectors, one):
        return F.linear(vectors, one["words"], one["biases"])


class BiasedWords(Words):
    """Its first class scores best, whichever word stands there."""

    def logits(self, vectors, one):
        bonus = torch.tensor([9.0, 0, 0]) * (torch.arange(len(vectors)) % 2)[:, None]
        return super().logits(vectors, one) + bonus


class ThreeWords(Words):
    """It runs with any number of words, and is right only for three."""

    def finish(self, found, one):
        found = super().finish(found, one)
        places = torch.arange(len(found)) * len(one["words"]) + found.pred_classes
        found.pred_classes = places % 3
        return found


class Synonyms(Words):
    """Several words stand for each class, so a word's place is not its class."""

    def logits(self, vectors, one):
        return super().logits(vectors, one).view(-1, 3, 4).amax(2)


class WordByWord(Words):
    """Python needs the number of words."""

    def logits(self, vectors, one):
        return super().logits(vectors, one) * sum([0.1] * len(one["words"]))


class _Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("words", torch.eye(4)[:, :3].contiguous())
        self.gain = nn.Parameter(torch.rand(4))

    def forward(self, vectors):
        return (vectors * self.gain) @ self.words


class HeldWords(Words):
    """Each stage has its own copy of the vocabulary."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([_Stage(), _Stage()])

    def logits(self, vectors, one):
        return sum(stage(vectors) for stage in self.stages)


class SharedWords(HeldWords):
    """As a project's own function leaves it after a change of vocabulary."""

    def __init__(self):
        super().__init__()
        shared = self.stages[0].words
        for stage in self.stages:
            del stage.words
            stage.words = shared


class Switched(Spots):
    """Scalars and truths, one of which it writes to."""

    def finish(self, found, one):
        found = found[one["wanted"][found.pred_classes]]
        if one["times"] > 1:
            found.scores = found.scores / one["times"].add_(1)
        return found


class Idle(Spots):
    def finish(self, found, one):
        found.scores = found.scores + 0 * one["prior"].sum()
        return found


class FusedWords(Fused, Words):
    def finish(self, found, one):
        return super().finish(found, one)[:50]  # a batch needs a limit


def small(cls):
    """It enlarges the images of `spots` by a third."""
    model = built(cls)
    model.d2trace_info = replace(model.d2trace_info, rule=InputRule("RGB", 64, 512))
    return model


def values(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def words(count, seed=0):
    return values(count, 4, seed=seed) - np.float32(0.5)
