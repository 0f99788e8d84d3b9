"""Reads the frames of a video file, and writes a drawn one, through PyAV."""

import os
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from d2trace.errors import InputError
from d2trace.formats.base import require_extra

SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv")
# Left to itself FFmpeg also reads playlists, which name further files and URLs.
_READING = {"format_whitelist": "avi,mov,matroska,mpeg,mpegts,asf", "protocol_whitelist": "none"}
_TICK = Fraction(1, 1000)


class Moment(NamedTuple):
    """A frame's number from 0, and its time in seconds after the first."""

    frame: int
    time: float


def is_video(file: str) -> bool:
    return file.lower().endswith(SUFFIXES) and os.path.isfile(file)


def frames(file: str) -> Iterator[tuple[Moment, Image.Image]]:
    """Upright, as a player shows them."""
    require_extra("video", "av")
    import av

    count = 0
    try:
        with open(file, "rb") as content, av.open(content, "r", options=_READING) as video:
            if not video.streams.video:
                raise InputError(f"{file}: holds no video\n  Check that it is the right file.")
            stream, start = video.streams.video[0], None
            for frame in video.decode(stream):
                time = (
                    count / float(stream.guessed_rate or 25) if frame.time is None else frame.time
                )
                start = time if start is None else start
                picture = frame.to_image().rotate(frame.rotation, expand=True)
                yield Moment(count, round(time - start, 6)), picture
                count += 1
    except (av.FFmpegError, OSError) as error:
        problem = f"damaged after frame {count}" if count else "not a video that can be read"
        raise InputError(
            f"{file}: {problem} ({error.strerror})\n  Copy or save it again."
        ) from error
    if not count:
        raise InputError(f"{file}: holds no frame that can be read\n  Copy or save it again.")


def comment_of(path: Path) -> str | None:
    import av

    try:
        with path.open("rb") as content, av.open(content, "r", options=_READING) as video:
            return video.metadata.get("comment")
    except (av.FFmpegError, OSError):
        return None


class VideoWriter:
    """An MP4 without sound, whose frames keep their times."""

    def __init__(self, path: Path, size: tuple[int, int], comment: str) -> None:
        import av

        self._file = av.open(os.path.abspath(path), "w", format="mp4")
        self._file.metadata["comment"] = comment
        self._stream = self._file.add_stream("h264", options={"preset": "veryfast", "crf": "20"})
        codec = self._stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in size)
        codec.pix_fmt, codec.time_base = "yuv420p", _TICK
        self._last = -1

    def add(self, picture: Image.Image, time: float) -> None:
        import av

        frame = av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")
        self._last = frame.pts = max(round(time / _TICK), self._last + 1)
        frame.time_base = _TICK
        self._file.mux(self._stream.encode(frame))

    def close(self) -> None:
        self._file.mux(self._stream.encode(None))
        self._file.close()
