import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from d2trace.errors import InputError, TooLargeError
from d2trace.runtime.images.reading import read_image

RGB = np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8)
GREY = RGB[..., 0]


def tiff(*pages, **options):
    """Each page is an array, or an array with options of its own."""
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for page in pages:
            values, own = page if isinstance(page, tuple) else (page, {})
            writer.write(values, metadata=None, **options | own)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("RGB", name) for name in ("tiff_lzw", "packbits", "tiff_adobe_deflate", "jpeg")]
    + [(mode, None) for mode in ("1", "L", "LA", "P", "RGBA", "CMYK", "LAB")]
    + [("1", "group4"), ("1", "group3"), ("YCbCr", "jpeg"), ("YCbCr", "tiff_lzw")]
    + [("L", "jpeg"), ("CMYK", "jpeg")],
)
def test_ordinary_files_have_the_colours_that_detectron2_reads(mode, compression):
    Image.fromarray(RGB).convert(mode).save(file := io.BytesIO(), "TIFF", compression=compression)
    expected = np.asarray(Image.open(file).convert("RGB"), int)
    rounding = 2 if compression == "jpeg" or mode == "YCbCr" else 0
    np.testing.assert_allclose(read_image(file.getvalue()), expected, atol=rounding)


def test_premultiplied_alpha_is_divided_out():
    half = np.dstack([RGB // 2, np.full_like(GREY, 128)])
    found = read_image(tiff(half, photometric="rgb", extrasamples=["assocalpha"]))
    np.testing.assert_allclose(found, RGB.astype(int), atol=2)


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize("options", [{}, {"tile": (16, 16), "compression": "lzw", "predictor": 2}])
def test_planes_and_negatives(scale, options):
    planar = tiff(RGB.transpose(2, 0, 1) * scale, photometric="rgb", planarconfig=2, **options)
    negative = tiff(~GREY * scale, photometric="miniswhite", **options)
    for source in (planar, Image.open(io.BytesIO(planar))):
        np.testing.assert_array_equal(read_image(source), RGB, strict=True)
    np.testing.assert_array_equal(read_image(negative, 1)[..., 0], GREY, strict=True)


def test_overviews_and_masks_are_passed_over_and_other_pages_are_not():
    overview = RGB[::2, ::2], {"subfiletype": 1}
    mask = GREY > 9, {"subfiletype": 4, "photometric": "mask"}
    for pages in ([RGB, overview, mask], [overview, RGB]):
        np.testing.assert_array_equal(read_image(tiff(*pages)), RGB)
    with pytest.raises(InputError, match="3 pages"):
        read_image(tiff(GREY, GREY, GREY))
    tifffile.imwrite(stack := io.BytesIO(), np.stack([GREY] * 5), imagej=True, truncate=True)
    with pytest.raises(InputError, match="5 pages"):
        read_image(stack.getvalue())


@pytest.mark.parametrize(
    "whole",
    [
        tiff(RGB, photometric="minisblack", planarconfig="contig", tile=(16, 16)),
        tiff(RGB, rowsperstrip=8, compression="jpeg"),
        tiff(RGB, RGB),
    ],
    ids=["tiles", "strips", "pages"],
)
def test_a_file_that_is_cut_anywhere_is_damaged(whole):
    for end in range(8, len(whole), 193):
        with pytest.raises(InputError, match="damaged"):
            read_image(whole[:end])


def test_large_pieces_of_wide_values_count_for_the_memory_that_they_take():
    def read(dtype, **layout):
        file = tiff(np.full((1300, 1300, 4), 7, dtype), photometric="rgb", **layout)
        return read_image(file, max_pixels=1300**2, pixel_range=(0, 256))

    assert (read("f4", rowsperstrip=1300) == 7).all() and (read("f8", rowsperstrip=99) == 7).all()
    for layout in ({"rowsperstrip": 1300}, {"tile": (1312, 1200)}):
        with pytest.raises(TooLargeError):
            read("f8", **layout)


def test_a_huge_tile_counts_against_the_limit():
    with pytest.raises(TooLargeError):
        read_image(tiff(GREY, tile=(2048, 2048), compression="zlib"), max_pixels=10**6)


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_three_pages_are_one_picture_only_if_the_file_calls_them_channels(kind):
    def stack(axes):
        options = {kind: True, "metadata": {"axes": axes}, "photometric": "minisblack"}
        tifffile.imwrite(file := io.BytesIO(), RGB.transpose(2, 0, 1), **options)
        return file.getvalue()

    np.testing.assert_array_equal(read_image(stack("CYX")), RGB)
    with pytest.raises(InputError, match="3 pages"):
        read_image(stack("ZYX"))
