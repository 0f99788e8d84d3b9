"""Turns whatever the user has into the graph's input: an HxWxC array, usually RGB bytes."""

import io
import os
import re
import stat
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import IO, Any, TypeAlias

import numpy as np
from PIL import Image, ImageFile, JpegImagePlugin

from d2trace.errors import InputError, TooLargeError
from d2trace.runtime.images.deep_files import DEEP_READERS, read_deep
from d2trace.runtime.images.depth import PixelRange, Stored, as_bytes, as_floats, for_the_eye
from d2trace.runtime.images.tiff import TIFF_MAGIC, read_tiff, several_pictures, wrong_bands

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray

MAX_SIDE = 32768
MAX_PIXELS = 250_000_000  # The largest phone cameras write 200 megapixels.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"}
    | {".pnm", ".ppm", ".tif", ".tiff", ".webp", ".heic", ".heif", ".j2k", ".j2c", ".jpx"}
)

# Named one by one, because some of Pillow's other readers start outside programs.
_READERS = ("PNG", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_UNREAD = {
    rb"\Z": "the file is empty",
    rb".{4}ftyp(hei|mif1)": "HEIC, as iPhones save",
    rb".{4}ftypavi": "AVIF, which needs a Pillow that is built with it",
    rb".{128}DICM": "DICOM",
    rb"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
    rb"(?i)\s*<(!doctype )?html": "a web page, as a failed download leaves",
}
_LONGEST_MARK = 132
_JPEG_MAGIC = b"\xff\xd8\xff"
_EXIF_ORIENTATION = 0x0112
_GREY_SHARES = np.array([0.299, 0.587, 0.114], np.float32)  # Pillow's


def read_image(
    source: ImageSource,
    channels: int = 3,
    max_pixels: int = MAX_PIXELS,
    *,
    dtype: str = "uint8",
    pixel_range: PixelRange | None = None,
) -> np.ndarray:
    """A path, a file or its bytes, a PIL image, an array or a tensor, as upright HxWxC pixels.

    Three channels are RGB, and one is grey. Any other number are the image's bands as they are.
    `dtype` is that of the model's input. `Predictor.read` passes all of these for its model.
    """
    convert = as_bytes if dtype == "uint8" else as_floats
    pixels = convert(_read(source, channels, max_pixels), pixel_range, name_of(source))
    return _with_channels(pixels, channels)


def read_for_drawing(source: ImageSource, channels: int = 3) -> np.ndarray:
    """As `read_image`, but bytes whatever the depth."""
    stored = _read(source, channels, MAX_PIXELS)
    return _with_channels(for_the_eye(stored, name_of(source)), channels)


def _read(source: ImageSource, channels: int, max_pixels: int) -> Stored:
    if isinstance(source, getattr(sys.modules.get("torch"), "Tensor", ())):
        source = _of_tensor(source, channels)
    if isinstance(source, np.ndarray):
        return Stored(_checked_array(source, channels, max_pixels))
    kinds = str | os.PathLike | bytes | bytearray | memoryview | Image.Image
    if not (isinstance(source, kinds) or hasattr(source, "read")):
        raise InputError(
            f"cannot use a {type(source).__name__} as an image\n"
            f"  Pass a path, a file's bytes, a PIL image, or an {_layout(channels)} numpy array."
        )
    name = "PIL image" if isinstance(source, Image.Image) else name_of(source)
    check_size = partial(_check_size, name=name, max_pixels=max_pixels)
    try:
        if isinstance(source, Image.Image) and not _is_still_a_file(source):
            return _upright(*_decode(source, name, channels, check_size))
        with _as_file(source, name) as file:
            if _starts_with(file, TIFF_MAGIC):
                return _upright(*read_tiff(file, name, channels, check_size))
            with _open(file, name) as image:
                return _upright(*_decode(image, name, channels, check_size))
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise TooLargeError(f"{name}: too large. {error}\n  Shrink it or cut it up.") from error
    except Exception as error:  # Decoders report damage with almost any type of exception.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{name}: {error.strerror}\n  Check the path.") from error
        raise InputError(
            f"{name}: the image is damaged ({error})\n  Copy or save it again."
        ) from error


def name_of(source: object) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"


def _is_still_a_file(image: Any) -> bool:
    """Whether Pillow has yet to load it from a format whose depth it may cut."""
    is_waiting = image.format in ("TIFF", *DEEP_READERS) and image.tile and image.fp
    return bool(is_waiting) and getattr(image, "n_frames", 1) == 1


def _as_file(source: Any, name: str) -> AbstractContextManager[IO[bytes]]:
    if isinstance(source, ImageFile.ImageFile) and source.fp:
        return nullcontext(source.fp)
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
        try:
            return JpegImagePlugin.JpegImageFile(file)
        except SyntaxError as error:
            if "-bit" not in str(error):
                raise
            raise InputError(f"{name}: a JPEG of over 8 bits\n  Save it as PNG or TIFF.") from error
    Image.init()
    try:
        image = Image.open(file, formats=[reader for reader in _READERS if reader in Image.OPEN])
    except Image.UnidentifiedImageError as error:
        file.seek(0)
        start = file.read(_LONGEST_MARK)
        kind = next((f" ({k})" for mark, k in _UNREAD.items() if re.match(mark, start, re.S)), "")
        raise InputError(
            f"{name}: not an image that can be read{kind}\n"
            "  Save it as JPEG, PNG, TIFF, WebP or BMP."
        ) from error
    if (frames := getattr(image, "n_frames", 1)) > 1:
        raise several_pictures(name, frames)
    return image


def _decode(
    image: Any, name: str, channels: int, check_size: Callable[[int, int], None]
) -> tuple[Stored, int]:
    """The pixels of a PIL image, and its orientation."""
    check_size(image.height, image.width)
    mode = {1: "L", 3: "RGB"}.get(channels)
    stored = read_deep(image)
    if stored is None:
        image.load()  # First, since loading a TIFF applies its orientation and clears the tag.
    orientation = 1
    with suppress(Exception):  # A viewer shows a picture with broken EXIF as it is stored.
        orientation = image.getexif().get(_EXIF_ORIENTATION, 1)
    if stored is None and image.mode.startswith(("I", "F")):
        # Pillow's readers of these two formats hold 16 bits in its 32-bit mode.
        has_16_bits = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
        values = np.atleast_3d(np.asarray(image))
        stored = Stored(values, 65535 if has_16_bits and image.mode != "F" else None)
    elif stored is None:
        if image.mode == "P" and mode:
            image = image.convert("RGBA")  # Straight to RGB warns if the palette has transparency.
        if mode is not None and image.mode != mode:
            image = image.convert(mode)  # Drops alpha, as detectron2's data loader does.
        stored = Stored(np.atleast_3d(np.array(image)))
    bands = stored.values.shape[2]
    if bands > 4 if mode else bands != channels:
        raise wrong_bands(name, bands, channels)
    colours = stored.values[..., : 1 if bands < 3 else 3]
    return replace(stored, values=colours) if mode else stored, orientation


def _upright(stored: Stored, orientation: int) -> Stored:
    values = stored.values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else stored.values
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return replace(stored, values=values[::down, ::across])


def _with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Grey from RGB, or RGB from grey."""
    if pixels.shape[2] < channels:
        pixels = pixels.repeat(channels, 2)
    elif pixels.shape[2] > channels and pixels.dtype == np.uint8:
        pixels = np.atleast_3d(np.array(Image.fromarray(pixels).convert("L")))
    elif pixels.shape[2] > channels:
        pixels = pixels @ _GREY_SHARES[:, None]
    return np.require(pixels, requirements=["C", "W", "E"])


def _of_tensor(tensor: Any, channels: int) -> np.ndarray:
    """Channels last, or first as torchvision has them."""
    if str(tensor.dtype) != "torch.uint8":
        raise InputError(
            f"an image tensor must be uint8, not {tensor.dtype}, which is often normalised\n"
            "  Pass its bytes, or a numpy array with `pixel_range`."
        )
    array = tensor.numpy(force=True)
    if array.ndim == 3 and array.shape[0] == channels != array.shape[2]:
        return array.transpose(1, 2, 0)
    return array


def _checked_array(array: np.ndarray, channels: int, max_pixels: int) -> np.ndarray:
    pixels = array[..., None] if channels == 1 and array.ndim == 2 else array
    if pixels.dtype.kind not in "uif":
        advice = "Pass whole numbers or floats."
    elif pixels.shape[2:] == (channels,) or channels == 1 and pixels.shape[2:] == (3,):
        _check_size(pixels.shape[0], pixels.shape[1], "image array", max_pixels)
        return pixels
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
    return f"HxWx{channels}" + " RGB" * (channels == 3)


def _check_size(height: int, width: int, name: str, max_pixels: int, weight: float = 1) -> None:
    """Each pixel takes the memory of `weight` usual ones."""
    max_pixels = int(max_pixels / weight)
    if min(height, width) < 1:
        raise InputError(f"{name}: has no pixels ({height}x{width})\n  Check how it was cropped.")
    if max(height, width) > MAX_SIDE or height * width > max_pixels:
        raise TooLargeError(
            f"{name}: too large at {height}x{width}; the limits are {MAX_SIDE} pixels a side and "
            f"{max_pixels / 10**6:g} megapixels\n  Shrink it or cut it up."
        )
