"""Reads the frames of a video file, and writes a drawn one, through PyAV."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from d2trace.errors import InputError, TooLargeError
from d2trace.formats.base import require_extra
from d2trace.runtime.bulk.containers import is_cut_off
from d2trace.runtime.images.reading import MAX_SIDE

SUFFIXES = (
    *(".3gp", ".avi", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"),
)
# Left to itself FFmpeg also reads playlists, which name further files and URLs.
_READING = {"format_whitelist": "avi,mov,matroska,mpeg,mpegts,asf", "protocol_whitelist": "none"}
_TICK = Fraction(1, 10_000)


class Moment(NamedTuple):
    """A frame's number from 0, and its time in seconds after the first."""

    frame: int
    time: float


def is_video(file: str) -> bool:
    return file.lower().endswith(SUFFIXES) and os.path.isfile(file)


def frames(file: str, as_stored: bool = False) -> Iterator[tuple[Moment, Image.Image]]:
    """As a player shows them. If the file is cut off or damaged, an error follows the frames that
    are whole. With `as_stored`, grey of 9 to 14 bits keeps its values, as 16 bits always do."""
    require_extra("video", "av")
    import av

    count, damaged, is_cut, failure = 0, [], False, None
    try:
        with open(file, "rb") as content:
            is_cut = is_cut_off(content)
        with _opened(file) as (video, stream):
            start = None
            for frame in video.decode(stream):
                time = (
                    count / float(stream.guessed_rate or 25) if frame.time is None else frame.time
                )
                start = time if start is None else start
                if frame.is_corrupt:  # The decoder has made up a part of it.
                    damaged.append(count)
                else:
                    picture = _as_shown(frame, stream, file, as_stored)
                    yield Moment(count, round(time - start, 6)), picture
                count += 1
    except (av.FFmpegError, OSError, MemoryError) as error:
        failure = getattr(error, "strerror", "out of memory")
    if is_cut:
        problem = f"cut off or incomplete, with {count - len(damaged)} whole frames"
    elif failure and count:
        problem = f"damaged after {count} frames ({failure})"
    elif failure:
        problem = f"not a video that can be read ({failure})"
    elif damaged:
        problem = f"damaged in {len(damaged)} of {count} frames, first in frame {damaged[0]}"
    elif not count:
        problem = "holds no frame that can be read"
    else:
        return
    raise InputError(f"{file}: {problem}\n  Copy or save it again.")


def length_of(file: str) -> float:
    """Seconds from the first frame until picture and sound have ended, without decoding them."""
    import av

    start, end = math.inf, -math.inf
    with suppress(av.FFmpegError), _opened(file) as (video, stream):  # `frames` reports damage.
        for packet in video.demux(stream, *video.streams.audio):
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None and not packet.is_discard:
                end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
                if packet.stream.type == "video":
                    start = min(start, float(stamp * packet.time_base))
    return max(end - start, 0)


@contextmanager
def _opened(file: str) -> Iterator[tuple[Any, Any]]:
    """The container, and the stream that a player would choose, which is no cover picture."""
    import av

    with open(file, "rb") as content, av.open(content, "r", options=_READING) as video:
        if (stream := video.streams.best("video")) is None:
            raise InputError(f"{file}: holds no video\n  Check that it is the right file.")
        yield video, stream


def _as_shown(frame: Any, stream: Any, file: str, as_stored: bool) -> Image.Image:
    """With square pixels, and then mirrored and turned as its display matrix says."""
    width = max(round(frame.width * float(stream.sample_aspect_ratio or 1)), 1)
    if width > MAX_SIDE:
        raise TooLargeError(f"{file}: too large at {width} pixels wide\n  Shrink it.")
    # Sixteen bits of grey are a sensor's values, whose range is no more agreed than in an image.
    bits = frame.format.components[0].bits if frame.format.name.startswith("gray") else 8
    layout = f"gray{bits}le" if bits == 16 or as_stored and 8 < bits < 16 else "rgb24"
    square = {} if width == frame.width else {"width": width, "interpolation": "BICUBIC"}
    picture = Image.fromarray(frame.to_ndarray(format=layout, **square))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return picture
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if a * d < b * c:
        picture, a, b = ImageOps.mirror(picture), -a, -b
    return picture.rotate(round(math.degrees(math.atan2(-b, a))), expand=True)


class VideoWriter:
    """An MP4 without sound, whose frames keep their times. The last stays until `length`."""

    def __init__(self, path: Path, size: tuple[int, int], length: float) -> None:
        import av

        self._file = av.open(os.path.abspath(path), "w", format="mp4")
        # With frames out of order, an MP4 of uneven times states a wrong length.
        options = {"preset": "veryfast", "crf": "20", "bf": "0"}
        self._stream = self._file.add_stream("h264", options=options)
        codec = self._stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in size)
        codec.pix_fmt, codec.time_base = "yuv420p", _TICK
        self._size, self._end, self._last = size, round(length / _TICK), -1
        self._held: Any = None

    def add(self, picture: Image.Image, time: float) -> None:
        import av

        if picture.size != self._size:  # as in the recording of a call
            picture = ImageOps.pad(picture, self._size)
        frame = av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")
        self._last = frame.pts = max(round(time / _TICK), self._last + 1)
        frame.time_base = _TICK
        self._encode(frame)

    def close(self) -> None:
        with self._file:
            self._encode(None)
            self._release(self._end)

    def _encode(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            self._release(packet.pts or 0)
            self._held = packet

    def _release(self, until: int) -> None:
        """A packet is held back until it is known how long it is shown."""
        if self._held is not None:
            self._held.duration = max(until - self._held.pts, 1)
            self._file.mux(self._held)
