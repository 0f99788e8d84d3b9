"""Reads TIFF files, through tifffile: pictures of any depth, and bands that are not colours."""

import math
import struct
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import IO, Any

import numpy as np
from PIL import Image

from d2trace.errors import InputError, TooLargeError
from d2trace.runtime.images.depth import Stored

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# By the tag PhotometricInterpretation: how many bands make the colour, and Pillow's name for them.
_COLOURS = {
    "MINISWHITE": (1, "L"),
    "MINISBLACK": (1, "L"),
    "PALETTE": (1, "P"),
    "RGB": (3, "RGB"),
    "SEPARATED": (4, "CMYK"),
    "YCBCR": (3, "YCbCr"),
    "CIELAB": (3, "LAB"),
}
_JPEG = (6, 7, 33007, 34892)  # compressions whose decoder turns YCbCr into RGB
_PREMULTIPLIED = 1  # in the tag ExtraSamples
_MOST_PAGES = 1024  # a hyperspectral image has a few hundred bands
_USUAL_TILE = 1024 * 1024  # pixels; a tile up to this size may be larger than any limit
_USUAL_BYTES = 44  # for each pixel: what a limit on pixels leaves room for


def read_tiff(
    file: IO[bytes], name: str, channels: int, check_size: Callable[..., None]
) -> tuple[Stored, int]:
    """The pixels and the file's orientation.

    A model of one or three channels gets a picture's grey or RGB. Otherwise the bands stay in the
    file's order, and may be interleaved, in planes, or one on each page.
    """
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        _check_whole(tiff, name)
        # GeoTIFFs keep overviews and masks on further pages.
        pages: list[Any] = [page.aspage() for page in tiff.pages]
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
        first = pages[0]
        kind = getattr(first.photometric, "name", first.photometric)
        if kind not in _COLOURS or first.dtype is None or first.dtype.kind not in "buif":
            raise _unusual(name, f"{kind} pixels of type {first.dtype}")
        colours, mode = _COLOURS[kind]
        # detectron2's loader drops alpha, and a fourth band beside RGB whatever it holds.
        spare = int(mode == "RGB" or any(first.extrasamples))
        is_picture = channels in (1, 3) and colours <= first.samplesperpixel <= colours + spare
        if len(pages) == channels == 3 and tiff.series[0].axes == "CYX":  # as microscopes write
            is_picture = False
        _check_pages(tiff, pages, name, is_picture)
        if not is_picture and (count := len(pages) * first.samplesperpixel) != channels:
            raise wrong_bands(name, count, channels)
        for page in pages:
            check_size(page.imagelength, page.imagewidth, weight=_weight(page))
            if page.tilelength * page.tilewidth * page.tiledepth > _USUAL_TILE:
                check_size(page.tilelength * page.tiledepth, page.tilewidth)
        planes = [_decode(page, name) for page in pages]
        values = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
        stored = Stored(values, _full_value(first, values))
        if is_picture:
            stored = replace(_picture(stored, first, mode, name), is_negative=kind == "MINISWHITE")
        return stored, first.tags.valueof("Orientation", 1)


def wrong_bands(name: str, count: int, channels: int) -> InputError:
    return InputError(
        f"{name}: has {count} band{'s' * (count != 1)}, and this model takes {channels}\n"
        "  Save a TIFF with the bands that it was trained on, in the same order."
    )


def several_pictures(name: str, count: int) -> InputError:
    return InputError(
        f"{name}: holds {count} pages or frames\n  Save the one you mean as its own file."
    )


def _unusual(name: str, what: str) -> InputError:
    return InputError(
        f"{name}: cannot read a TIFF with {what}\n  Save it as grey or RGB, with LZW."
    )


def _check_whole(tiff: Any, name: str) -> None:
    """tifffile fills in black for the pixels that a file lacks, and passes over lost pages."""
    if next(islice(tiff.pages, _MOST_PAGES, None), None) is not None:
        raise TooLargeError(f"{name}: has over {_MOST_PAGES} pages\n  Save one as its own file.")
    file, form = tiff.filehandle, tiff.tiff
    file.seek(tiff.pages.next_page_offset)
    is_cut = not len(tiff.pages) or struct.unpack(form.offsetformat, file.read(form.offsetsize))[0]
    for page in tiff.pages:
        starts, sizes = page.dataoffsets, page.databytecounts
        is_cut = is_cut or min(len(starts), len(sizes)) < np.prod(page.chunked)
        is_cut = is_cut or any(start + size > file.size for start, size in zip(starts, sizes))
    if is_cut:
        raise ValueError("it is cut off")


def _check_pages(tiff: Any, pages: list[Any], name: str, is_picture: bool) -> None:
    # ImageJ lists only the first page of a large stack.
    listed = (tiff.imagej_metadata or {}).get("images", 1)
    if pages[0].imagedepth > 1 or listed > len(tiff.pages):
        raise several_pictures(name, max(pages[0].imagedepth, listed))
    are_bands = pages[0].samplesperpixel == 1 and len({(p.shape, p.dtype) for p in pages}) == 1
    if len(pages) > 1 and (is_picture or not are_bands):
        raise several_pictures(name, len(tiff.pages))


def _weight(page: Any) -> float:
    """Of a pixel. Beside the image, decoding holds a strip or tile twice, and the one before it."""
    piece = math.prod(page.chunks) * page.dtype.itemsize
    if piece <= _USUAL_TILE * _USUAL_BYTES or not page.nbytes:
        return 1
    held = page.nbytes + piece * (3 if math.prod(page.chunked) > 1 else 1)
    return max(held / (page.imagelength * page.imagewidth * _USUAL_BYTES), 1)


def _decode(page: Any, name: str) -> np.ndarray:
    try:
        values = page.asarray(squeeze=False, maxworkers=1)  # planes, depth, height, width, samples
    except NotImplementedError as error:
        raise _unusual(name, f"this form ({error})") from error
    values = values[:, 0].transpose(1, 2, 0, 3).reshape(page.imagelength, page.imagewidth, -1)
    return values.astype(np.uint8) if values.dtype == bool else values


def _full_value(page: Any, values: np.ndarray) -> int | None:
    bits = np.max(page.bitspersample)  # the decoder widens uneven bands, such as 5, 6 and 5
    if values.dtype.kind != "u" or bits > 16:
        return None
    if isinstance(page.bitspersample, tuple):
        return int(np.iinfo(values.dtype).max)
    # Cameras give their depth in this tag. Others give the brightest pixel, which is no range.
    most = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    is_depth = bits > 8 and most in [2**n - 1 for n in range(8, bits)] and values.max() <= most
    return most if is_depth else 2 ** int(bits) - 1


def _picture(stored: Stored, page: Any, mode: str, name: str) -> Stored:
    """Grey or RGB without alpha, in the colours that Pillow gives detectron2's data loader."""
    values = stored.values
    if mode == "P":
        is_narrow = page.colormap.max() < 256  # against the standard, but common
        return Stored((page.colormap.T >> 8 * (not is_narrow)).astype(np.uint8)[values[..., 0]])
    if mode == "YCbCr" and page.compression in _JPEG and page.planarconfig == 1:
        mode = "RGB"
    if mode == "RGB" and page.extrasamples == (_PREMULTIPLIED,) and stored.full == 255:
        mode = "RGBa"
    values = values[..., : Image.getmodebands(mode)]
    if mode in ("L", "RGB"):
        return replace(stored, values=values)
    if mode == "CMYK" and stored.full == 65535:  # shares of ink, whose range is never in doubt
        values = (values >> 8).astype(np.uint8)
    if values.dtype != np.uint8:
        raise _unusual(name, f"{mode} pixels of type {values.dtype}")
    image = Image.frombytes(mode, values.shape[1::-1], values.tobytes())
    return Stored(np.asarray(image.convert("RGBA" if mode == "RGBa" else "RGB"))[..., :3])
