import numpy as np
import pytest
import torch
from detectron2.data.transforms import ResizeShortestEdge
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from d2trace.capture.detector import pillow_order
from d2trace.capture.detector.resize import MAX_SIDE, Resize, _rounded_down
from d2trace.capture.graph.exporting import export_graph
from d2trace.capture.graph.shapes import fresh_size
from d2trace.models.info import InputRule, ModelInfo
from d2trace.models.preprocess import eager_inputs

SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)
COCO = InputRule("RGB", 800, 1333)


def size_in_tensors(rule, height, width):
    """Sizes that are not plain ints take the path that a graph records."""
    return Resize(rule).new_size(np.int64(height), np.int64(width))


def eager_size(rule, height, width):
    image = np.broadcast_to(np.uint8(0), (height, width, 3))
    change = ResizeShortestEdge([rule.min_size] * 2, rule.max_size).get_transform(image)
    return max(change.new_h, 1), max(change.new_w, 1)


@SEEDED
@given(st.integers(1, MAX_SIDE), st.integers(1, MAX_SIDE))
@example(1024, 2048)
@example(1, 1)
def test_new_size_is_detectron2s(height, width):
    assert size_in_tensors(COCO, height, width) == eager_size(COCO, height, width)
    assert Resize(COCO).new_size(height, width) == eager_size(COCO, height, width)


def test_sizes_that_end_in_one_half_round_as_in_detectron2():
    listed = _rounded_down(COCO)[:, 1::200].T.tolist()
    assert len(listed) > 20
    for short, long in [*listed, *((n, 2 * n) for n in range(300, 340))]:
        assert size_in_tensors(COCO, short, long) == eager_size(COCO, short, long)
        assert size_in_tensors(COCO, long, short) == eager_size(COCO, long, short)


@SEEDED
@given(st.integers(1, 700), st.integers(1, 700))
@example(1, 1)
@example(120, 160)
@example(338, 34)
@example(700, 5)
@example(633, 292)
def test_pixels_are_pillows_bit_for_bit(height, width):
    resize = Resize(InputRule("RGB", 200, 333))
    image = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    size = resize.new_size(height, width)
    wanted = np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR))
    assert np.array_equal(resize(torch.from_numpy(image), size).permute(1, 2, 0), wanted)


class Resized(torch.nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.resize = Resize(rule)

    def forward(self, image):
        sides = (fresh_size(side, 1, MAX_SIDE) for side in image.shape[:2])
        return {"image": self.resize(image, self.resize.new_size(*sides))}


def traced(rule):
    example = torch.zeros(34, 46, rule.channels, dtype=torch.uint8)
    axes = {0: ("height", 1, MAX_SIDE), 1: ("width", 1, MAX_SIDE)}
    graph = export_graph(Resized(rule), {"image": example}, {"image": axes})
    return lambda image: graph(torch.from_numpy(image))["image"]


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def test_one_graph_takes_the_passes_in_either_order(monkeypatch):
    order = pillow_order.when_height_loses_more
    monkeypatch.setattr("d2trace.capture.detector.resize.installed_order", lambda: order)
    graph, taken = traced(InputRule("RGB", 80, 133)), set()
    for sides in [(253, 117), (117, 253), (700, 5), (5, 700), (300, 1), (1, 1), (40, 30)]:
        image = noise(*sides, 3)
        found = graph(image).permute(1, 2, 0)
        height, width = found.shape[:2]
        taken.add(first := order(*sides, height, width))
        picture = Image.fromarray(image)
        for step in [(sides[1], height) if first else (width, sides[0]), (width, height)]:
            picture = picture.resize(step, Image.Resampling.BILINEAR)
        assert np.array_equal(found, picture)
    assert taken == {False, True}


@pytest.mark.parametrize(
    "channels, dtype", [(1, "uint8"), (2, "float32"), (3, "uint8"), (4, "float32"), (5, "float32")]
)
def test_any_number_of_channels_is_resized_as_detectron2_does(channels, dtype):
    rule = InputRule("BGR", 80, 133, channels=channels, dtype=dtype)
    graph = traced(rule)
    for sides in [(253, 117), (700, 5), (30, 41), (80, 100), (1, 1)]:
        image = noise(*sides, channels)
        wanted = eager_inputs(ModelInfo(rule), image)["image"]
        torch.testing.assert_close(graph(image), wanted, rtol=0, atol=0.01 * (channels > 4))
