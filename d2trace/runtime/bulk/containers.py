"""Whether a video file is as long as its container says. FFmpeg takes a cut for the end."""

import os
from collections.abc import Callable
from typing import BinaryIO

_ASF = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
_ASF_DATA = bytes.fromhex("3626b2758e66cf11a6d900aa0062ce6c")
_SEGMENT = bytes.fromhex("18538067")
_MP4_BOXES = b"ftyp styp moov mdat moof mfra sidx free skip wide uuid meta".split()
_TS_PACKETS = ((188, 0), (192, 4), (204, 0))  # size, and the place of the sync byte


def is_cut_off(file: BinaryIO) -> bool:
    """Steps from part to part, by the sizes in their headers. What is no part ends the search,
    since cameras append data of their own."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(1024)
    step: Callable[[bytes], int]
    if start.startswith(b"\x1aE\xdf\xa3"):
        step = _matroska_element
    elif start.startswith(b"RIFF"):
        step = _avi_chunk
    elif start.startswith(_ASF):
        step = _asf_object
    elif start.startswith(b"\0\0\1\xba"):
        step = _mpeg_packet
    elif start[4:8] in _MP4_BOXES:
        step = _mp4_box
    else:
        return any(size % each for each, at in _TS_PACKETS if set(start[at::each]) == {0x47})
    place = stated_end = 0
    while place < size:
        file.seek(place)
        if not (length := step(header := file.read(24).ljust(24, b"\0"))):
            return place < stated_end  # such as the zeros of an unfinished download
        if header.startswith(_SEGMENT):  # One element holds all the others, so step inside.
            stated_end, length = place + length, 4 + _length_of_number(header[4])
        place += length
    return max(place, stated_end) > size


def _matroska_element(header: bytes) -> int:
    """It starts with two numbers, an id and a size."""
    id_length = _length_of_number(header[0])
    size_length = _length_of_number(header[id_length])
    # Not a header, a segment or one of its parts, or a time or a block in a cluster:
    if not (id_length == 4 or header[0] in b"\xe7\xa3\xa0\xa7\xab\xec\xbf") or size_length > 8:
        return 0
    unknown = (1 << 7 * size_length) - 1  # as a live recording has it; its children follow
    size = int.from_bytes(header[id_length : id_length + size_length], "big") & unknown
    return id_length + size_length + (0 if size == unknown else size)


def _length_of_number(first_byte: int) -> int:
    """Matroska tells it by the leading zeros."""
    return 9 - first_byte.bit_length()


def _avi_chunk(header: bytes) -> int:
    size = int.from_bytes(header[4:8], "little")
    return 8 + size if header.startswith(b"RIFF") and size != 0xFFFFFFFF else 0


def _asf_object(header: bytes) -> int:
    return int.from_bytes(header[16:], "little") if header[:16] in (_ASF, _ASF_DATA) else 0


def _mpeg_packet(header: bytes) -> int:
    if not header.startswith(b"\0\0\1") or header[3] < 0xBA:
        return 0
    if header[3] == 0xBA:  # The header of a pack, in MPEG-2 or else in MPEG-1.
        return 14 + header[13] % 8 if header[4] >> 6 == 1 else 12
    return 6 + int.from_bytes(header[4:6], "big")


def _mp4_box(header: bytes) -> int:
    size = int.from_bytes(header[:4], "big")
    if header[4:8] not in _MP4_BOXES:
        return 0
    return int.from_bytes(header[8:16], "big") if size == 1 else size
