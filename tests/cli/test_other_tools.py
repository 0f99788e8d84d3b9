"""Results for spreadsheets and labelling tools, videos, and odd files in a folder."""

import csv
import json
import os
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import d2trace
from d2trace.cli.main import main
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.verify.judges.matching import mask_iou
from tests.parity import discs
from tests.paths import DATA

ARTIFACT = DATA / "v1" / "onnx"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/sub").mkdir(parents=True)
    shutil.copy(DEMO_IMAGE, "in/sub/a.png")
    Image.new("RGB", (60, 50)).save("in/empty.png")


@pytest.fixture(scope="module")
def found():
    return d2trace.load(ARTIFACT)(DEMO_IMAGE)


def predict(*words):
    return main(["predict", str(ARTIFACT), *words])


def test_csv_keeps_formulas_as_text_and_the_run_ends_with_counts(found, capsys):
    shutil.copy(DEMO_IMAGE, name := '=1+1,"é".png')
    assert predict(name, "--csv", "found.csv") == 0 == predict(name, "--csv", "found.csv")
    rows = list(csv.DictReader(Path("found.csv").read_text("utf-8-sig").splitlines()))
    assert {row["file"] for row in rows} == {f"'{name}"}
    assert [float(row["x1"]) for row in rows] == pytest.approx(found.boxes[:, 2], abs=0.01)
    assert [int(row["mask_area"]) for row in rows] == pytest.approx(found.masks.sum((1, 2)), abs=2)
    printed = capsys.readouterr()
    assert f"{(found.classes == 0).sum():9} circle" in printed.err and not printed.out


def test_pycocotools_and_supervision_read_the_data_set_back(found):
    import supervision

    assert predict("in", "--dataset", "set.json") == 0 == predict("in", "--dataset", "set.json")
    data = COCO("set.json")
    assert [image["file_name"] for image in data.dataset["images"]] == ["empty.png", "sub/a.png"]
    entries = data.loadAnns(data.getAnnIds(2))
    assert [data.cats[e["category_id"]]["name"] for e in entries] == [d.class_name for d in found]
    theirs = supervision.DetectionDataset.from_coco("in", "set.json", force_masks=True)
    for masks in ([data.annToMask(entry) > 0 for entry in entries], theirs[1][2].mask):
        assert len(masks) == len(found) and min(map(mask_iou, masks, found.masks)) >= 0.95


@pytest.mark.parametrize(
    ("option", "edit"),
    [
        ("--csv", lambda text: text.replace("\r\n", ",checked\r\n")),
        ("--csv", lambda text: "name,age\r\n"),
        ("--dataset", lambda text: json.dumps(json.loads(text))),
    ],
)
def test_a_file_that_the_user_has_saved_is_kept(option, edit, capsys):
    assert predict("in", option, "mine") == 0
    Path("mine").write_bytes(content := edit(Path("mine").read_bytes().decode()).encode())
    assert predict("in", option, "mine") == 2
    assert Path("mine").read_bytes() == content and "did not write" in capsys.readouterr().err


def film(name, counts, times):
    with av.open(name, "w") as video:
        stream = video.add_stream("h264", options={"crf": "10"})
        codec = stream.codec_context
        codec.width, codec.height, codec.time_base = 300, 150, Fraction(1, 100)
        for count, time in zip(counts, times):
            frame = av.VideoFrame.from_ndarray(discs(150, 300, count), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 100)
            video.mux(stream.encode(frame))
        video.mux(stream.encode(None))


def test_a_video_gives_a_record_for_each_frame_and_a_drawn_video():
    film("clip.mkv", [1, 0, 3, 2], [0, 4, 8, 50])
    for _ in range(2):
        assert predict("clip.mkv", "--json", "a.jsonl", "--csv", "a.csv", "--draw", "out") == 0
    records = list(map(json.loads, Path("a.jsonl").read_text().splitlines()))
    expected = [(0, 0, 1), (1, 0.04, 0), (2, 0.08, 3), (3, 0.5, 2)]
    assert [(one["frame"], one["time"], len(one["detections"])) for one in records] == expected
    assert Path("a.csv").read_text().splitlines()[-1].startswith("clip.mkv,3,0.5,0,circle")
    with av.open("out/clip.mkv.mp4") as video:
        frames = list(video.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.04, 0.08, 0.5])
    changes = [
        np.abs(frames[n].to_ndarray(format="rgb24") - discs(150, 300, c).astype(int)).max()
        for n, c in ((0, 1), (1, 0))
    ]
    assert changes[0] > 100 > 20 > changes[1]


def test_a_broken_video_or_a_playlist_is_reported_and_a_users_video_is_kept(capsys):
    film("clip.mp4", [1], [0])
    Path("list.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    assert predict("list.mp4", "in/empty.png") == 2
    assert (
        "list.mp4: not a video" in (printed := capsys.readouterr()).err and "empty" in printed.out
    )
    shutil.copy("clip.mp4", "in/sub/clip.mp4")
    assert predict("clip.mp4", "--draw", "in/sub") == 2
    assert Path("in/sub/clip.mp4").read_bytes() == Path("clip.mp4").read_bytes()


def test_odd_files_are_read_or_reported_and_the_run_goes_on():
    picture = Image.fromarray(discs(100, 101, 1))
    picture.save("in/code.j2k")
    picture.save("in/renamed.dat", "BMP")
    picture.save("in/" + "é" * 125 + "x.bmp")
    os.mkfifo("in/pipe.png")
    outcome = d2trace.predict(ARTIFACT, "in", draw="out")
    assert (outcome.total, len(list(Path("out").rglob("*.png")))) == (6, 5)
    assert [len(one["detections"]) for one in outcome.records if "height" in one].count(1) == 3
    assert "a pipe" in outcome.errors[0]


def test_several_images_in_flight_give_the_same_results_in_order():
    for count in range(9):
        Image.fromarray(discs(120, 300 + count, count % 4)).save(f"in/{count}.png")
    serial, together = (d2trace.predict(ARTIFACT, "in", workers=n, threads=n) for n in (1, 3))
    assert together.records == serial.records and together.counts["circle"] >= 12
