import numpy as np
import torch
from detectron2.data.transforms import ResizeShortestEdge
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from d2trace.capture.resize import MAX_SIDE, Resize, _rounded_down
from d2trace.models.info import InputRule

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
@given(st.integers(8, 700), st.integers(1, 700))
@example(1, 1)
@example(120, 160)
@example(338, 34)
def test_pixels_are_pillows_bit_for_bit(height, width):
    resize = Resize(InputRule("RGB", 200, 333))
    image = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    size = resize.new_size(height, width)
    picture = Image.fromarray(image)
    if height - size[0] > max(0, 2 * (width - size[1])):
        # Pillow 13 shrinks such an image in height first. The graph keeps the older order.
        picture = picture.resize((size[1], height), Image.Resampling.BILINEAR)
    wanted = np.asarray(picture.resize(size[::-1], Image.Resampling.BILINEAR))
    assert np.array_equal(resize(torch.from_numpy(image), size).permute(1, 2, 0), wanted)
