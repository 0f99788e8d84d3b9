"""Reads TIFF files whose bands are not colours, such as multispectral images."""

import sys
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from d2trace.errors import InputError

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY, _RGB = (0, 1), 2  # values of the tag PhotometricInterpretation


def read_bands(
    file: IO[bytes], name: str, channels: int, check_size: Callable[[int, int, str], None]
) -> np.ndarray | None:
    """HxWxC in the file's order of bands, or None for an ordinary picture and an ordinary model.

    The bands may be interleaved, in planes, or one on each page.
    """
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        first = tiff.pages.first
        if channels in (1, 3) and _is_picture(first):
            return None
        # GeoTIFFs keep previews and masks on further pages.
        pages: list[Any] = [page.aspage() for page in tiff.pages]
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
        _check_pages(pages, name, channels)
        check_size(pages[0].imagelength, pages[0].imagewidth, name)
        pixels = np.concatenate([_decode(page, name) for page in pages], axis=2)
        return _upright(pixels, first.tags.valueof("Orientation", 1))


def wrong_bands(name: str, count: int, channels: int) -> InputError:
    return InputError(
        f"{name}: has {count} band{'s' * (count != 1)}, and this model takes {channels}\n"
        "  Save a TIFF with the bands that it was trained on, in the same order."
    )


def _is_picture(page: Any) -> bool:
    """Whether it holds colours and at most an alpha band. Pillow drops further bands unasked."""
    if page.photometric in _GREY:
        return bool(page.samplesperpixel <= 2)
    return bool(page.photometric != _RGB or page.samplesperpixel <= 4)


def _check_pages(pages: list[Any], name: str, channels: int) -> None:
    layouts = {(page.imagelength, page.imagewidth, page.samplesperpixel) for page in pages}
    is_stack = len(pages) > 1 and (len(layouts) > 1 or pages[0].samplesperpixel > 1)
    if is_stack or pages[0].imagedepth > 1:
        raise InputError(
            f"{name}: holds several images, not the bands of one\n"
            "  Save the one you mean as its own file."
        )
    if (count := len(pages) * pages[0].samplesperpixel) != channels:
        raise wrong_bands(name, count, channels)
    for page in pages:
        if page.dtype != np.uint8 or page.bitspersample != 8:
            raise InputError(
                f"{name}: bands of {page.dtype} have no agreed range of brightness\n"
                "  Scale them to 8 bits as your training images were."
            )


def _decode(page: Any, name: str) -> np.ndarray:
    try:
        pixels = page.asarray(squeeze=False)  # planes, depth, height, width, samples
    except (ValueError, ImportError) as error:
        if "imagecodecs" not in str(error):
            raise
        raise InputError(
            f"{name}: {error}\n  Run: {sys.executable} -m pip install imagecodecs"
        ) from error
    return pixels[:, 0].transpose(1, 2, 0, 3).reshape(page.imagelength, page.imagewidth, -1)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::down, ::across])
