import struct
import zlib

import numpy as np
import pytest
import tifffile
from detectron2.data import detection_utils
from PIL import Image, ImageOps

from d2trace.errors import InputError
from d2trace.runtime.images.reading import read_image

RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.webp", "WEBP"), ("a.TIFF", "TIFF"), ("wrong.JPG", "PNG"), ("é à ü", "BMP")],
)
def test_content_decides_the_format(tmp_path, name, kind):
    Image.fromarray(RGB).save(tmp_path / name, kind, lossless=True)
    np.testing.assert_array_equal(read_image(tmp_path / name), RGB)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    plain, turned = tmp_path / f"plain.{suffix}", tmp_path / f"turned.{suffix}"
    Image.fromarray(RGB).save(plain)
    Image.fromarray(RGB).save(turned, exif=exif)
    expected = Image.fromarray(read_image(plain))
    expected.getexif()[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(expected))
    assert expected.shape[:2] == ((20, 12) if orientation > 4 else (12, 20))
    np.testing.assert_array_equal(read_image(turned), expected)
    with open(turned, "rb") as file:
        np.testing.assert_array_equal(read_image(Image.open(file)), expected)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("8.png", GREY),
        ("alpha.png", np.dstack([GREY, RGB[..., 1]])),
        ("16.png", GREY.astype("<u2") * 257),
        ("16.tif", GREY.astype("<u2") * 257),
        ("16.pgm", GREY.astype("<u2") * 257),
        ("big-endian.tif", (GREY.astype("<u2") * 256).astype(">u2")),
    ],
)
def test_grey(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), np.dstack([GREY] * 3))


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("CMYK", "a.tif"), ("P", "a.png")])
def test_colour_modes(tmp_path, mode, name):
    pixels = RGB // 255 * 255 | RGB // 128 * 255  # Eight colours, which any palette holds.
    Image.fromarray(pixels).convert(mode).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), pixels)


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg")[0, 0], (200, 30, 90), atol=2)


def test_any_size_round_trips(tmp_path):
    random = np.random.default_rng(1)
    for size in [(1, 1), (1, 32768), (5000, 1), *random.integers(1, 200, (25, 2))]:
        pixels = random.integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "a.png")
        np.testing.assert_array_equal(read_image(tmp_path / "a.png"), pixels)


def test_a_reversed_view_becomes_contiguous():
    pixels = read_image(RGB[..., ::-1])
    assert pixels.flags.c_contiguous
    np.testing.assert_array_equal(pixels, RGB[..., ::-1])


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (RGB / 255, "pixel_range"),
        (RGB.transpose(2, 0, 1), "transpose"),
        (RGB[None], "batch"),
        (GREY, "fromarray"),
        (RGB[:0], "no pixels"),
        (np.zeros((1, 32769, 3), np.uint8), "too large"),
        (RGB.tolist(), "cannot use a list"),
        (Image.new("F", (4, 4)), "8 bits"),
    ],
)
def test_wrong_arrays_are_refused(source, advice):
    with pytest.raises(InputError, match=advice):
        read_image(source)


def test_broken_files_are_named(tmp_path):
    image = Image.fromarray(np.tile(RGB, (9, 9, 1)))
    for name in ("cut.jpg", "cut.png"):
        image.save(tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:900])
    image.save(tmp_path / "pages.tif", save_all=True, append_images=[image])
    (tmp_path / "empty.png").touch()
    causes = {
        "cut.jpg": "damaged",
        "cut.png": "damaged",
        "pages.tif": "2 pages",
        "empty.png": "not an image",
        "missing.png": "No such file",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_image(tmp_path / name)


def test_the_pixel_limit_comes_before_decoding(tmp_path):
    # Only the headers claim these sizes, so decoding would report damage instead.
    for name in ("a.png", "a.jpg"):
        Image.fromarray(RGB).save(tmp_path / name)
        data = bytearray((tmp_path / name).read_bytes())
        if name == "a.png":
            data[16:24] = struct.pack(">II", 20000, 20000)
            data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
        else:
            start = data.index(b"\xff\xc0") + 5
            data[start : start + 4] = struct.pack(">HH", 20000, 20000)
        (tmp_path / name).write_bytes(data)
        with pytest.raises(InputError, match="too large"):
            read_image(tmp_path / name)


def test_one_channel_is_detectron2s_grey(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.tif")
    expected = detection_utils.read_image(str(tmp_path / "a.tif"), "L")
    for source in (tmp_path / "a.tif", RGB, expected, expected[..., 0]):
        np.testing.assert_array_equal(read_image(source, 1), expected, strict=True)


BANDS = np.random.default_rng(2).integers(0, 256, (12, 20, 5), np.uint8)


def save_bands(path, pixels, layout="contig", **options):
    pixels = pixels if layout == "contig" else pixels.transpose(2, 0, 1)
    tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig=layout, **options)
    return path


@pytest.mark.parametrize("layout", ["contig", "separate", None])
def test_bands_in_every_layout(tmp_path, layout):
    path = save_bands(tmp_path / "a.tif", BANDS, layout, compression="zlib")
    preview = {"subfiletype": 1, "photometric": "minisblack", "planarconfig": layout and "contig"}
    tifffile.imwrite(
        path, BANDS[::2, ::2] if layout else BANDS[::2, ::2, 0], append=True, **preview
    )
    np.testing.assert_array_equal(read_image(path, 5), BANDS, strict=True)
    for channels in (1, 3, 4):
        with pytest.raises(InputError, match="a.tif: (has 5 bands|holds 6 pages)"):
            read_image(path, channels)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_bands_are_turned_like_pictures(tmp_path, orientation):
    tag = [(0x0112, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "picture.tif", RGB, extratags=tag)
    bands = read_image(save_bands(tmp_path / "bands.tif", RGB, extratags=tag))
    np.testing.assert_array_equal(bands, read_image(tmp_path / "picture.tif"))


def test_bands_from_other_sources(tmp_path):
    Image.fromarray(BANDS[..., :4]).save(tmp_path / "four.png")
    np.testing.assert_array_equal(read_image(tmp_path / "four.png", 4), BANDS[..., :4])
    np.testing.assert_array_equal(read_image(BANDS, 5), BANDS)
    cut = save_bands(tmp_path / "cut.tif", BANDS)
    cut.write_bytes(cut.read_bytes()[:-100])
    for source, cause in [
        (tmp_path / "four.png", "has 4 bands, and this model takes 5"),
        (RGB, "must be HxWx5"),
        (BANDS.transpose(2, 0, 1), "transpose"),
        (save_bands(tmp_path / "deep.tif", BANDS.astype("u2")), "--pixel-range"),
        (cut, "damaged"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_image(source, 5)
