import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from d2trace.errors import InputError
from d2trace.runtime.detections import Detections
from d2trace.runtime.images.depth import checked_range
from d2trace.runtime.images.reading import read_image

RANDOM = np.random.default_rng(0)
RGB = RANDOM.integers(0, 256, (40, 48, 3), np.uint8)
WIDE = RGB.astype(np.uint16)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def pnm(values, full=65535):
    head = b"P%d %d %d %d\n" % (3 + values.ndim, *values.shape[1::-1], full)
    return head + values.astype(">u2").tobytes()


def jpeg_2000(values, bits=16):
    return imagecodecs.jpeg2k_encode(values, reversible=True, bitspersample=bits)


def with_marks(values, where):
    values = values.copy()
    values[where] = 65535
    return values


WRITERS = [tiff, imagecodecs.png_encode, pnm, jpeg_2000]
UNFILLED = {
    "8 bits": WIDE,
    "12 bits": WIDE * 16,
    "15 bits": WIDE * 128,
    "dark": WIDE * 22 + 300,
    "offset": WIDE * 16 + 2**15,
    "hot pixel": with_marks(WIDE * 16, (3, 3)),
    "no data": with_marks(WIDE * 16, slice(20)),
}


@pytest.mark.parametrize("write", WRITERS)
def test_full_16_bits_need_no_range(write):
    noisy = WIDE << 8 | RANDOM.integers(0, 256, RGB.shape, np.uint16)
    np.testing.assert_array_equal(read_image(write(noisy)), RGB, strict=True)
    np.testing.assert_array_equal(read_image(write(WIDE // 8 * 257)), RGB // 8)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("kind", UNFILLED)
def test_a_range_that_is_not_filled_must_be_stated(write, kind):
    for values in (UNFILLED[kind], UNFILLED[kind][..., 0].copy()):
        with pytest.raises(InputError, match="16-bit(.|\n)*--pixel-range"):
            read_image(write(values))


@pytest.mark.parametrize("write", [*WRITERS, np.asarray])
def test_a_stated_range_scales_and_a_deep_model_gets_the_stored_values(write):
    dark = UNFILLED["dark"]
    found = read_image(write(dark), pixel_range=(300, 300 + 22 * 255))
    np.testing.assert_array_equal(found, RGB, strict=True)
    found = read_image(write(dark), dtype="float32")
    np.testing.assert_array_equal(found, dark.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    "write",
    [
        lambda values: tiff(values, bitspersample=12),
        lambda values: tiff(values, extratags=[(281, "H", 1, 4095)]),
        lambda values: pnm(values, 4095),
        lambda values: b"P2 48 40 4095\n" + " ".join(map(str, values.ravel())).encode(),
        lambda values: jpeg_2000(values, 12),
    ],
)
def test_a_file_may_state_its_own_range(write):
    file = write(values := WIDE[..., 0] * 8)
    np.testing.assert_array_equal(read_image(file, 1)[..., 0], RGB[..., 0] // 2)
    np.testing.assert_array_equal(read_image(file, 1, pixel_range=(0, 2040)), RGB[..., :1])
    np.testing.assert_array_equal(read_image(file, dtype="float32"), np.dstack([values] * 3))


@pytest.mark.parametrize("write", WRITERS)
def test_an_open_pil_image_keeps_its_depth_and_a_cut_file_is_refused(write):
    image = Image.open(io.BytesIO(file := write(WIDE * 16)))
    for _ in range(2):
        np.testing.assert_array_equal(read_image(image, pixel_range=(0, 4095)), RGB)
    with pytest.raises(InputError, match="damaged"):
        read_image(file[: len(file) // 2], pixel_range=(0, 4095))


def test_floats_signed_values_and_what_lies_outside_the_range():
    for values, ends in ((RGB / 255, (0, 1)), (RGB.astype(np.int16) - 1000, (-1000, -745))):
        with pytest.raises(InputError, match="--pixel-range"):
            read_image(file := tiff(values, photometric="rgb"))
        np.testing.assert_array_equal(read_image(file, pixel_range=ends), RGB)
    assert read_image(np.array([[-5, 999]]), 1, pixel_range=(0, 9)).ravel().tolist() == [0, 255]
    np.testing.assert_array_equal(read_image(RGB, pixel_range=(0, 4095)), RGB)
    for dtype in ("uint8", "float32"):
        with pytest.raises(InputError, match="NaN"):
            read_image(np.array([[1, np.nan]]), 1, dtype=dtype, pixel_range=(0, 1))


def test_a_deep_model_takes_bytes_only_with_its_range():
    with pytest.raises(InputError, match="has 8 bits(.|\n)*--pixel-range"):
        read_image(RGB, dtype="float32")
    found = read_image(tiff(RGB), dtype="float32", pixel_range=(0, 65535))
    np.testing.assert_array_equal(found, WIDE * 257)


@pytest.mark.parametrize("given", [(5, 5), (9, 0), (0, np.inf), (np.nan, 1), (1,), "01", 4095])
def test_a_range_has_two_ends_in_order(given):
    with pytest.raises(InputError, match="0,4095"):
        checked_range(given)


def test_deep_pixels_can_be_drawn_on():
    for source in (tiff(WIDE * 16), WIDE * np.float32(0.001)):
        picture = np.asarray(Detections(RGB.shape[:2], {}).draw(source), int)
        np.testing.assert_allclose(picture, RGB, atol=3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (imagecodecs.jpeg8_encode(WIDE * 16, bitspersample=12), "JPEG of over 8 bits"),
        (bytes(128) + b"DICM", "DICOM"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b"<!DOCTYPE html>", "web page"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_kind_of_file_that_is_not_read_is_named(content, cause):
    with pytest.raises(InputError, match=cause):
        read_image(content)
