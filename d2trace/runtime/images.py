"""Turns whatever the user has into the graph's input: an HxWxC uint8 array, usually RGB."""

import io
import os
import stat
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import IO, Any, TypeAlias

import numpy as np
from PIL import Image, JpegImagePlugin

from d2trace.errors import InputError, TooLargeError
from d2trace.runtime.bands import TIFF_MAGIC, read_bands, wrong_bands
from d2trace.runtime.depth import PixelRange, to_bytes

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray

MAX_SIDE = 32768
MAX_PIXELS = 250_000_000  # The largest phone cameras write 200 megapixels.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"}
    | {".pnm", ".ppm", ".tif", ".tiff", ".webp", ".heic", ".heif", ".j2k", ".j2c", ".jpx"}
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


def read_image(
    source: ImageSource,
    channels: int = 3,
    max_pixels: int = MAX_PIXELS,
    *,
    dtype: str = "uint8",
    pixel_range: PixelRange | None = None,
) -> np.ndarray:
    """A path, a file's bytes, an open file, a PIL image or an array, as upright HxWxC bytes.

    Three channels are RGB, and one is grey. Any other number are the image's bands as they are.
    `dtype` is that of the model's input. `Predictor.read` passes all of these for its model.
    """
    if isinstance(source, np.ndarray):
        if pixel_range is not None and source.dtype != np.uint8:
            source = to_bytes(source, *pixel_range)
        return _checked_array(source, channels, max_pixels)
    kinds = str | os.PathLike | bytes | bytearray | memoryview | Image.Image
    if not (isinstance(source, kinds) or hasattr(source, "read")):
        raise InputError(
            f"cannot use a {type(source).__name__} as an image\n"
            f"  Pass a path, a file's bytes, a PIL image, or an {_layout(channels)} numpy array."
        )
    name = "PIL image" if isinstance(source, Image.Image) else name_of(source)
    check_size = partial(_check_size, max_pixels=max_pixels)
    try:
        if isinstance(source, Image.Image):
            check_size(source.height, source.width, name)
            return _decode(source, name, channels)
        with _as_file(source, name) as file:
            is_tiff = _starts_with(file, TIFF_MAGIC)
            if is_tiff and (bands := read_bands(file, name, channels, check_size)) is not None:
                return bands
            with _open(file, name) as image:
                check_size(image.height, image.width, name)
                return _decode(image, name, channels)
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise TooLargeError(f"{name}: too large. {error}\n  Shrink it or cut it up.") from error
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


def name_of(source: object) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"


def _as_file(source: Any, name: str) -> AbstractContextManager[IO[bytes]]:
    if not isinstance(source, str | os.PathLike):
        content = source.read() if hasattr(source, "read") else source
        if isinstance(content, str):
            raise InputError('the image was opened as text\n  Open it with "rb".')
        return nullcontext(io.BytesIO(content))
    if not stat.S_ISDIR(mode := os.stat(source).st_mode) and not stat.S_ISREG(mode):
        # Opening a pipe waits for a writer, for ever if there is none.
        raise InputError(f"{name}: a pipe or a device, not a file\n  Save the image as a file.")
    return open(source, "rb")


def _starts_with(file: IO[bytes], magic: bytes | tuple[bytes, ...]) -> bool:
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    return start.startswith(magic)


def _open(file: IO[bytes], name: str) -> Image.Image:
    if _starts_with(file, _JPEG_MAGIC):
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


def _decode(image: Image.Image, name: str, channels: int) -> np.ndarray:
    mode = {1: "L", 3: "RGB"}.get(channels)
    if mode is None and len(image.getbands()) != channels:
        raise wrong_bands(name, len(image.getbands()), channels)
    # The readers of these two formats hold 16-bit grey in Pillow's 32-bit mode.
    is_16_bit = image.mode.startswith("I;16") or (
        image.mode == "I" and image.format in ("PNG", "PPM")
    )
    if image.mode in ("I", "F") and not is_16_bit:
        raise InputError(
            f"{name}: signed, 32-bit or float pixels have no agreed range of brightness\n"
            "  Scale it to 8 bits as your training images were."
        )
    is_narrowed = (
        not is_16_bit and ";16" in str(getattr(image, "tile", "")) and image.format != "BMP"
    )
    image.load()  # Before the tag is read: loading a TIFF applies its orientation and clears it.
    turn = None
    with suppress(Exception):  # A viewer shows a picture with broken EXIF as it is stored.
        turn = _UPRIGHT.get(image.getexif().get(_EXIF_ORIENTATION, 1))
    if is_16_bit or is_narrowed:
        colours = np.asarray(image if is_16_bit else image.convert("RGB"))
        if 0 < int(colours.max()) << 8 * is_narrowed < 2**12:
            raise InputError(
                f"{name}: 16-bit pixels that all lie under 4096, as from a 12-bit camera, would "
                "be nearly black\n  Scale it to 8 bits as your training images were."
            )
    if is_16_bit:
        # Image.convert would clip at 255 and turn most of the picture white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")  # Straight to RGB warns if the palette has transparency.
    if mode is not None and image.mode != mode:
        image = image.convert(mode)  # Drops alpha, as detectron2's data loader does.
    return np.atleast_3d(np.array(image if turn is None else image.transpose(turn)))


def _checked_array(array: np.ndarray, channels: int, max_pixels: int) -> np.ndarray:
    pixels = array[..., None] if channels == 1 and array.ndim == 2 else array
    is_colour = channels == 1 and pixels.shape[2:] == (3,)
    if pixels.dtype != np.uint8:
        advice = "Scale it to 0..255, then use .astype(np.uint8)."
    elif pixels.shape[2:] == (channels,) or is_colour:
        _check_size(pixels.shape[0], pixels.shape[1], "image array", max_pixels)
        if is_colour:
            return read_image(Image.fromarray(pixels), 1)
        return np.require(pixels, requirements=["C", "W", "E"])
    elif pixels.ndim == 3 and pixels.shape[0] == channels:
        advice = "If channels come first, use .transpose(1, 2, 0)."
    elif pixels.ndim == 4:
        advice = "For several images, use Predictor.batch."
    elif channels in (1, 3):
        advice = "For grey or RGBA pixels, pass PIL.Image.fromarray(array)."
    else:
        advice = f"Pass the {channels} bands that the model was trained on, in the same order."
    raise InputError(
        f"an image array must be {_layout(channels)}, not {array.dtype} of shape {array.shape}\n"
        f"  {advice}"
    )


def _layout(channels: int) -> str:
    return f"HxWx{channels} uint8" + " RGB" * (channels == 3)


def _check_size(height: int, width: int, name: str, max_pixels: int) -> None:
    if min(height, width) < 1:
        raise InputError(f"{name}: has no pixels ({height}x{width})\n  Check how it was cropped.")
    if max(height, width) > MAX_SIDE or height * width > max_pixels:
        raise TooLargeError(
            f"{name}: too large at {height}x{width}; the limits are {MAX_SIDE} pixels a side and "
            f"{max_pixels / 10**6:g} megapixels\n  Shrink it or cut it up."
        )
