"""Detectors that also return arithmetic on sizes, apart from the tests that pytest rewrites."""

import math

import torch
from torch.nn import functional as F

from tests.capture.own_code.models import Spots


class Calculator(Spots):
    def forward(self, inputs):
        (result,) = super().forward(inputs)
        height, width = inputs[0]["height"], inputs[0]["width"]
        numbers = self.numbers(height, width, len(result["instances"]))
        result["numbers"] = torch.stack([torch.full((), n, dtype=torch.int64) for n in numbers])
        return [result | self.tensors(height, width)]

    def tensors(self, height, width):
        return {}


class Everything(Calculator):
    def numbers(self, h, w, count):
        gap = w - h
        odd = 2 * gap + 1
        return [
            *(gap // 2, h // -3, gap // odd, -(-h // 32), gap >> 1, gap % -5, 7 % odd),
            *(math.ceil(gap / 7), int(gap / 7), round(gap / 2), round(h / w + 0.5)),
            *(int(h * 0.7), math.ceil(h * 1.1), round(h * 0.35), math.floor(gap * 0.3)),
            *(int(h * w * 0.3), int((count + h) * 0.7), int(w * (800 / w)), int(math.log2(h))),
            *(int(w > h * 0.7), int(h * 0.1 <= 6.3), int(max(h / w, w / h) > 1.4)),
        ]

    def tensors(self, h, w):
        small, odd = torch.arange(-20, 20) + (w - h), 2 * torch.arange(-20, 20) + 1
        large, quarters, halved = small * 1000003, small * 0.25, small.clone()
        halved //= 2
        whole = [
            *(large // 7, large % -7, large.fmod(7), 7 // odd, halved, small >> 1),
            *(torch.div(large, odd, rounding_mode=mode) for mode in ("floor", "trunc")),
            *(small.abs(), small**4, small.floor(), small.chunk(1)[0]),
        ]
        fractions = [quarters // 0.1, quarters % -0.3, quarters.fmod(0.3), quarters.trunc()]
        resized = F.interpolate(torch.ones(1, 1, h, 4), scale_factor=0.7, mode="bilinear")
        return {
            "whole": torch.stack(whole),
            "fractions": torch.stack(fractions),
            "resized": resized.sum().round().long(),
        }


class OwnResize(Calculator):
    def numbers(self, h, w, count):
        scale = 800 / min(h, w)
        return [int(w * scale + 0.5)]


class Hashed(Calculator):
    def numbers(self, h, w, count):
        return [(h * w) ** 2 % 1009]
