"""Which convolutions of a graph gain from Winograd's method, and with which tiles."""

from typing import NamedTuple

from torch import SymInt, fx

from d2trace.capture.graph.editing import aten, calls
from d2trace.capture.graph.program import arguments_of
from d2trace.capture.graph.shapes import upper_bound
from d2trace.formats.passes.attention import before_attention
from d2trace.kernels.winograd import LEAST_CHANNELS

_LEAST_PIXELS = 800  # with fewer, making the larger filters costs more than they save
# By the fewest pixels that each is for. Each larger tile doubles the rounding error.
_TILES = {40_000: 7, 10_000: 6, 2_500: 5, 0: 4}
_PIECE = 1_200_000  # input values at a time, so that a piece's scratch stays in the cache
_MOST_PIECES, _LANES = 12, 2
_LARGEST_TYPICAL_IMAGE = 1344**2


class Plan(NamedTuple):
    """Each of the `turns` takes `lanes` pieces of the map. Threads share out the lanes first, so
    that a piece stays in one core's cache through all its steps."""

    tile: int
    turns: int
    lanes: int

    @property
    def pieces(self) -> int:
        return self.turns * self.lanes


def _tile_for(pixels: int, height: int | SymInt, width: int | SymInt) -> int:
    """Of a small map for each box, a tile that does not fit covers mostly padding."""
    if isinstance(height, int) and isinstance(width, int) and height <= 32:
        return min((4, 5), key=lambda tile: (tile + 2) ** 2 * (-height // tile) * (-width // tile))
    return next(tile for least, tile in _TILES.items() if pixels >= least)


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
        if plain and shape[2:] == (3, 3) and min(shape[:2]) >= LEAST_CHANNELS:
            found.append(node)
    return found


def plans(module: fx.GraphModule) -> dict[str, Plan]:
    """By node name, for a typical image: half the pixels, or boxes, that a layer can get."""

    def most_pixels(node: fx.Node) -> int:
        count, _, height, width = node.args[0].meta["val"].shape
        return upper_bound(count * height * width) or 2**31

    chosen = {}
    for node in candidates(module):
        _, channels, height, width = node.args[0].meta["val"].shape
        pixels = most_pixels(node) // 2
        if not isinstance(height, int):  # a model that never resizes has a far higher bound
            image = most_pixels(calls(module, aten.conv2d.default)[0])
            pixels = pixels * min(image, _LARGEST_TYPICAL_IMAGE) // image
        if pixels >= _LEAST_PIXELS:
            pieces = min(pixels * channels // _PIECE + 1, _MOST_PIECES)
            lanes = min(pieces, _LANES)
            chosen[node.name] = Plan(_tile_for(pixels, height, width), -(-pieces // lanes), lanes)
    return chosen
