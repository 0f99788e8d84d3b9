"""Turns whatever the user has into the graph's input: an HxWx3 uint8 RGB array."""

import os
from typing import IO, TypeAlias

import numpy as np
from PIL import Image, JpegImagePlugin

from d2trace.errors import InputError

ImageSource: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray

MAX_SIDE = 32768
MAX_PIXELS = 250_000_000  # The largest phone cameras write 200 megapixels.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"}
    | {".pnm", ".ppm", ".tif", ".tiff", ".webp", ".heic", ".heif"}
)

# Named one by one, because some of Pillow's other readers start outside programs.
_READERS = ("PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_JPEG_MAGIC = b"\xff\xd8\xff"
_EXIF_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(source: ImageSource) -> np.ndarray:
    """A path, PIL image or RGB array as an upright, contiguous HxWx3 uint8 RGB array."""
    if isinstance(source, np.ndarray):
        return _checked_array(source)
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise InputError(
            f"cannot use a {type(source).__name__} as an image\n"
            "  Pass a path, a PIL image, or an HxWx3 uint8 RGB numpy array."
        )
    name = "PIL image" if isinstance(source, Image.Image) else os.fspath(source)
    try:
        if isinstance(source, Image.Image):
            return _decode(source, name)
        with open(source, "rb") as file, _open(file, name) as image:
            return _decode(image, name)
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name}: too large. {error}\n  Shrink it or cut it in tiles.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"{name}: not an image that can be read\n  Save it as JPEG, PNG, TIFF, WebP or BMP."
        ) from error
    except Exception as error:  # Decoders report damage with almost any type of exception.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{name}: {error.strerror}\n  Check the path.") from error
        raise InputError(
            f"{name}: the image is damaged ({error})\n  Copy or save it again."
        ) from error


def _open(file: IO[bytes], name: str) -> Image.Image:
    is_jpeg = file.read(len(_JPEG_MAGIC)) == _JPEG_MAGIC
    file.seek(0)
    if is_jpeg:
        # Image.open would refuse a 200-megapixel photo, by a limit shared with the whole process,
        # and would count a phone's embedded previews as frames.
        return JpegImagePlugin.JpegImageFile(file)
    Image.init()
    image = Image.open(file, formats=[reader for reader in _READERS if reader in Image.OPEN])
    frames = getattr(image, "n_frames", 1)
    if frames > 1:
        raise InputError(
            f"{name}: holds {frames} pages or frames\n  Save the one you mean as its own file."
        )
    return image


def _decode(image: Image.Image, name: str) -> np.ndarray:
    _check_size(image.height, image.width, name)
    # The readers of these two formats hold 16-bit grey in Pillow's 32-bit mode.
    is_16_bit = image.mode.startswith("I;16") or (
        image.mode == "I" and image.format in ("PNG", "PPM")
    )
    if image.mode in ("I", "F") and not is_16_bit:
        raise InputError(
            f"{name}: signed, 32-bit or float pixels have no agreed range of brightness\n"
            "  Scale it to 8 bits as your training images were."
        )
    image.load()  # Before the tag is read: loading a TIFF applies its orientation and clears it.
    turn = _UPRIGHT.get(image.getexif().get(_EXIF_ORIENTATION, 1))
    if is_16_bit:
        # Image.convert would clip at 255 and turn most of the picture white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")  # Straight to RGB warns if the palette has transparency.
    if image.mode != "RGB":
        image = image.convert("RGB")  # Drops alpha, as detectron2's data loader does.
    return np.array(image if turn is None else image.transpose(turn))


def _checked_array(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.uint8:
        advice = "Scale it to 0..255, then use .astype(np.uint8)."
    elif array.ndim == 3 and array.shape[2] == 3:
        _check_size(array.shape[0], array.shape[1], "image array")
        return np.require(array, requirements=["C", "W", "E"])
    elif array.ndim == 3 and array.shape[0] == 3:
        advice = "If channels come first, use .transpose(1, 2, 0)."
    elif array.ndim == 4:
        advice = "For several images, use Predictor.batch."
    else:
        advice = "For grey or RGBA pixels, pass PIL.Image.fromarray(array)."
    raise InputError(
        f"an image array must be HxWx3 uint8 RGB, not {array.dtype} of shape {array.shape}\n"
        f"  {advice}"
    )


def _check_size(height: int, width: int, name: str) -> None:
    if min(height, width) < 1:
        raise InputError(f"{name}: has no pixels ({height}x{width})\n  Check how it was cropped.")
    if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
        raise InputError(
            f"{name}: too large at {height}x{width}; the limits are {MAX_SIDE} pixels a side and "
            f"{MAX_PIXELS // 10**6} megapixels\n  Shrink it or cut it in tiles."
        )
