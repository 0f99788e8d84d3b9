"""Winograd's minimal filtering for 3x3 convolutions: the matrices, and which layers gain.

A tile of m x m outputs is A [(G g) * (B d)] for a filter g and the (m + 2) x (m + 2) inputs d.
That takes (m + 2)^2 products instead of 9 m^2: a quarter as many for m = 4, a fifth for m = 6.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from torch import fx

from d2trace.capture.graph.editing import aten, calls
from d2trace.capture.graph.program import arguments_of
from d2trace.capture.graph.shapes import upper_bound
from d2trace.formats.passes.attention import before_attention

# Any distinct points are exact. These keep the rounding error low.
_POINTS = {4: (0, 0.75, -0.75, 1.5, -1.5), 6: (0, 0.5, -0.5, 1, -1, 2, -2)}
_LEAST_CHANNELS = 128  # with fewer, the transforms cost more than the products they save
_LARGE = 10_000
_PIECE = 1_200_000  # input values at a time, so that a piece's scratch stays in the cache
_MOST_PIECES = 12
_LARGEST_TYPICAL_IMAGE = 1344**2


class Transforms(NamedTuple):
    """B and A for one axis, and G for both at once."""

    inputs: np.ndarray
    filters: np.ndarray
    outputs: np.ndarray


class Plan(NamedTuple):
    tile: int
    pieces: int


@cache
def transforms(tile: int) -> Transforms:
    """By Toom-Cook: evaluate at the points and at infinity, multiply, interpolate."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(tile + 2)).T
    scale = np.abs(interpolation).max(1, keepdims=True)
    filters = evaluation(3) * scale
    matrices = interpolation / scale, np.kron(filters, filters), evaluation(tile).T
    return Transforms(*(np.ascontiguousarray(matrix, np.float32) for matrix in matrices))


def _plan_for(pixels: int, channels: int) -> Plan:
    return Plan(6 if pixels >= _LARGE else 4, min(pixels * channels // _PIECE + 1, _MOST_PIECES))


def candidates(module: fx.GraphModule) -> list[fx.Node]:
    """The wide, plain 3x3 convolutions with stored weights, but for those before attention."""
    found, delicate = [], before_attention(module)
    for node in calls(module, aten.conv2d.default):
        if node in delicate:
            continue
        call = arguments_of(node)
        if any(given.op != "get_attr" for given in (call["weight"], call["bias"]) if given):
            continue
        shape = call["weight"].meta["val"].shape
        plain = {call["groups"], *call["stride"], *call["dilation"], *call["padding"]} == {1}
        if plain and shape[2:] == (3, 3) and min(shape[:2]) >= _LEAST_CHANNELS:
            found.append(node)
    return found


def plans(module: fx.GraphModule, least_values: int) -> dict[str, Plan]:
    """By node name, for a typical image: half the pixels, or boxes, that a layer can get.

    On an input of fewer than `least_values`, the larger filters cost more than they save.
    """

    def most_pixels(node: fx.Node) -> int:
        count, _, height, width = node.args[0].meta["val"].shape
        return upper_bound(count * height * width) or 2**31

    chosen = {}
    for node in candidates(module):
        _, channels, height, _ = node.args[0].meta["val"].shape
        pixels = most_pixels(node) // 2
        if not isinstance(height, int):  # a model that never resizes has a far higher bound
            image = most_pixels(calls(module, aten.conv2d.default)[0])
            pixels = pixels * min(image, _LARGEST_TYPICAL_IMAGE) // image
        if pixels * channels >= least_values:
            plan = _plan_for(pixels, channels)
            # Tiles of 6 would mostly cover the padding of a small map for each box.
            small = isinstance(height, int) and height <= 32
            chosen[node.name] = plan._replace(tile=4) if small else plan
    return chosen
