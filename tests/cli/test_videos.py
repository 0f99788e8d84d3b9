"""Videos are read as a player shows them, and drawn with their times. No model runs here."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from d2trace.errors import InputError
from d2trace.runtime.bulk.drafts import clear_abandoned, draft_in
from d2trace.runtime.bulk.pictures import PictureFolder
from d2trace.runtime.bulk.video import Moment, frames

NOISE = np.random.default_rng(0).integers(0, 256, (30, 48, 64, 3), np.uint8)
CORNERS = np.uint8([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [0, 0, 0]]])
QUARTERS = CORNERS.repeat(24, 0).repeat(32, 1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def film(name, pictures, codec="h264", times=None, prepare=None, sound=0, options=None):
    """At 25 frames a second, or at `times` in 25ths, with `sound` seconds of silence."""
    with av.open(name, "w", options=options) as video:
        stream = video.add_stream(codec, rate=25)
        stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
        audio = video.add_stream("aac", rate=8000, layout="mono") if sound else None
        if prepare:
            prepare(stream)
        for time, picture in zip(times or range(len(pictures)), pictures):
            layout = "rgb24" if picture.ndim == 3 else stream.codec_context.pix_fmt
            frame = av.VideoFrame.from_ndarray(picture, layout)
            frame.pts, frame.time_base = time, Fraction(1, 25)
            video.mux(stream.encode(frame))
        video.mux(stream.encode(None))
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), "f"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            video.mux([*audio.encode(silence), *audio.encode(None)])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_turned_and_mirrored(turns, mirrored):
    film("a.mp4", [QUARTERS], prepare=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored))
    ((_, picture),) = frames("a.mp4")
    expected = np.rot90(QUARTERS, turns)[:, :: -1 if mirrored else 1]
    assert np.abs(np.asarray(picture, int) - expected).mean() < 10


@pytest.mark.parametrize(
    ("name", "turn", "size"), [("a.mkv", 0, (96, 48)), ("a.mp4", 90, (48, 96))]
)
def test_pixels_are_made_square_before_the_turn(name, turn, size):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(turn)

    film(name, [QUARTERS], prepare=prepare)
    assert [picture.size for _, picture in frames(name)] == [size]


def test_colours_follow_the_files_matrix_and_range():
    with av.open("a.mp4", "w") as video:
        stream = video.add_stream("h264", rate=25, options={"crf": "1"})
        codec = stream.codec_context
        codec.width, codec.height, codec.colorspace, codec.color_range = 64, 48, 1, 2
        frame = av.VideoFrame.from_ndarray(QUARTERS // 2 + 40, "rgb24")
        frame = frame.reformat(format="yuv420p", dst_colorspace="itu709", dst_color_range="JPEG")
        video.mux([*stream.encode(frame), *stream.encode(None)])
    ((_, picture),) = frames("a.mp4")
    np.testing.assert_allclose(np.asarray(picture)[12::24, 16::32], CORNERS // 2 + 40, atol=3)


@pytest.mark.parametrize(("bits", "as_stored"), [(16, False), (12, True)])
def test_deep_grey_keeps_its_values(bits, as_stored):
    values = NOISE[0, ..., 0].astype(np.uint16) * 15
    film(
        "a.mkv",
        [values],
        "ffv1",
        prepare=lambda s: setattr(s.codec_context, "pix_fmt", f"gray{bits}le"),
    )
    ((_, picture),) = frames("a.mkv", as_stored)
    np.testing.assert_array_equal(picture, values)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mkv", "h264", None),
        ("live.webm", "libvpx", {"live": "1"}),
        ("a.avi", "mpeg4", None),
        ("a.mp4", "h264", {"movflags": "faststart"}),
        ("pieces.mp4", "h264", {"movflags": "frag_every_frame+empty_moov"}),
        ("a.ts", "h264", None),
        ("a.mts", "h264", None),
        ("a.mpg", "mpeg2video", None),
        ("a.wmv", "wmv2", None),
    ],
)
def test_a_cut_off_video_gives_its_frames_and_then_an_error(name, codec, options):
    film(name, NOISE, codec, options=options)
    assert len(list(frames(name))) == 30
    content = Path(name).read_bytes()
    for share in (0.61, 0.77, 0.93):
        Path(name).write_bytes(content[: int(len(content) * share)])
        read = []
        with pytest.raises(InputError, match="cut off|damaged"):
            read.extend(frames(name))
        assert 5 < len(read) < 30


def test_a_download_that_ends_in_zeros_is_reported():
    film("a.webm", NOISE, "libvpx")
    content = Path("a.webm").read_bytes()
    Path("a.webm").write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(InputError, match="incomplete"):
        list(frames("a.webm"))


def test_a_cameras_trailer_is_no_damage():
    film("a.mp4", NOISE[:2])
    Path("a.mp4").write_bytes(Path("a.mp4").read_bytes() + b"the maker's own data")
    assert len(list(frames("a.mp4"))) == 2


def draw(name):
    with PictureFolder(Path("drawn"), [name]) as pictures:
        for moment, picture in frames(name):
            pictures.save(name, picture, moment)
    return pictures.path(name)


@pytest.mark.parametrize(
    ("name", "times", "sound", "seconds"),
    [
        ("a.mp4", [0, 1, 2, 3, 25, 50, 75, 99], 0, 4),
        ("a.mkv", [50, 51, 52, 146, 147, 148, 149], 0, 4),
        ("a.mp4", [0, 1, 2], 3, 3),
    ],
)
def test_a_drawn_video_has_the_same_times_and_length(name, times, sound, seconds):
    film(name, NOISE[: len(times)], times=times, sound=sound, prepare=in_order)
    with av.open(str(draw(name))) as video:
        assert video.duration / av.time_base == pytest.approx(seconds, abs=0.08 if sound else 0.01)
        drawn = [frame.time for frame in video.decode(video=0)]
    assert drawn == pytest.approx([(time - times[0]) / 25 for time in times])


def in_order(stream):
    stream.codec_context.max_b_frames = 0


def test_a_killed_runs_draft_is_cleared_and_a_live_ones_is_not():
    (folder := Path("drawn")).mkdir()
    (abandoned := folder / f".d2trace-{'0' * 32}.partial").write_text("half a video")
    Image.new("RGB", (8, 8)).save("a.png")
    with draft_in(folder) as live, live.open("wb"):
        with PictureFolder(Path("drawn"), ["a.png"]) as pictures:
            pictures.save("a.png", Image.new("RGB", (8, 8)))
        clear_abandoned(folder)
        assert live.exists() and not abandoned.exists()
    assert not live.exists()


@pytest.mark.parametrize("name", ["a.png", "a.JPG", "a.mp4"])
def test_a_picture_holds_its_own_proof_and_nothing_lies_beside_it(name):
    Path(name).touch()
    if is_video := name.endswith("mp4"):
        Image.new("RGB", (16, 16)).save(name, "GIF")

    def draw():
        with PictureFolder(Path("drawn"), [name]) as pictures:
            pictures.save(name, Image.new("RGB", (16, 16)), Moment(0, 0) if is_video else None)

    draw()
    draw()
    (picture,) = Path("drawn").iterdir()
    with av.open(picture) as file:
        assert [frame.width for frame in file.decode(video=0)] == [16]
    if not is_video:
        Image.open(picture).verify()
    whole = picture.read_bytes()
    for place in (5, len(whole) // 2, len(whole) - 1):
        picture.write_bytes(
            edited := whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        )
        with pytest.raises(InputError, match="would be replaced"):
            draw()
        assert list(Path("drawn").iterdir()) == [picture] and picture.read_bytes() == edited
