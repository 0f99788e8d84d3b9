import io
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import tifffile
from PIL import Image
from pycocotools import mask as coco_mask

import d2trace
from d2trace.cli.main import COMMANDS, main, parser_for
from d2trace.manifest import Labels
from d2trace.runtime.bulk import run
from d2trace.runtime.bulk.files import FileIndex, find_images
from d2trace.runtime.bulk.layouts import JsonLines
from d2trace.runtime.bulk.pictures import PictureFolder
from d2trace.runtime.bulk.results import results_file
from d2trace.runtime.coco.results import match_categories
from d2trace.runtime.detections import Detections
from d2trace.runtime.predictor import Predictor
from tests.paths import ROOT

ARTIFACT = ROOT / "tests/data/v1/onnx"
SHAPES = ROOT / "d2trace/demo/shapes.png"
NAMES = [*map(os.path.normpath, ["in/001.png", "in/a é.PNG", "in/no extension", "in/sub/001.png"])]
WINDOWS = sys.platform == "win32"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/sub").mkdir(parents=True)
    shapes = Image.open(SHAPES)
    for step, name in enumerate(NAMES):
        shapes.crop((4 * step, 0, *shapes.size)).save(name, "PNG")
    Path("in/notes.txt").write_text("not an image")
    Path("in/._001.png").write_text("left by macOS")
    if not WINDOWS:
        Path("in/sub/loop").symlink_to("..")


def predict(*words):
    return main(["predict", str(ARTIFACT), *words, "--threads", "1"])


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_stdout_holds_only_the_results(capsys):
    assert predict("in") == 0
    lines = records(capsys.readouterr().out)
    assert [line["file"] for line in lines] == NAMES
    found = d2trace.load(ARTIFACT, threads=1)(NAMES[1])
    assert len(found)
    assert [entry["box"] for entry in lines[1]["detections"]] == found.boxes.tolist()
    masks = [coco_mask.decode(entry["mask"]) for entry in lines[1]["detections"]]
    np.testing.assert_array_equal(masks, found.masks)


def test_a_bad_image_is_reported_and_the_rest_are_done(capsys):
    Path("in/b.jpg").write_text("not an image")
    assert predict("in", "--json", "new/out.jsonl") == 2
    lines = records(Path("new/out.jsonl").read_text())
    assert [line["file"] for line in lines if line.get("detections")] == NAMES
    assert "not an image" in lines[2]["error"]
    assert f"error: in{os.sep}b.jpg" in capsys.readouterr().err
    assert sorted(os.listdir("new")) == [".out.jsonl.d2trace", "out.jsonl"]
    assert predict("in/b.jpg", "--json", "new/out.jsonl") == 2
    assert records(Path("new/out.jsonl").read_text()) == lines


@pytest.mark.parametrize("name", ["out.jsonl", "out.json"])
def test_an_interrupted_run_resumes(name, monkeypatch, capsys):
    assert predict(NAMES[0], "--json", name) == 0
    earlier, calls, original = Path(name).read_text(), [], Predictor.__call__

    def interrupt_the_fourth(self, *inputs):
        calls.append(inputs)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return original(self, *inputs)

    monkeypatch.setattr(Predictor, "__call__", interrupt_the_fourth)
    assert predict("in", "--json", name) == 130
    assert Path(name).read_text() == earlier
    assert predict("in", "--json", name, "--score-threshold", "0.9") == 2
    assert "unfinished run" in capsys.readouterr().err

    shutil.copy(NAMES[3], NAMES[0])
    shutil.copy(SHAPES, "in/000.png")
    assert predict("in", "--json", name) == 0
    assert len(calls) == 4 + 3  # The one left over, the changed one and the new one.
    assert predict("in", "--json", f"whole-{name}") == 0
    assert Path(name).read_text() == Path(f"whole-{name}").read_text() != earlier


def test_coco_results_take_their_ids_from_the_annotations():
    found = d2trace.load(ARTIFACT, threads=1)(NAMES[3])
    names = found.labels.class_names
    data = {
        "images": [{"id": 7 * n, "file_name": name[3:]} for n, name in enumerate(NAMES)],
        "categories": [{"id": 90 - 10 * n, "name": name} for n, name in enumerate(names)],
    }
    Path("truth.json").write_text(json.dumps(data))
    assert predict("in", "--json", "out.json", "--annotations", "truth.json") == 0
    results = [row for row in json.loads(Path("out.json").read_text()) if row["image_id"] == 21]
    assert [row["category_id"] for row in results] == (90 - 10 * found.classes).tolist() != []
    assert results[0]["bbox"][2:] == (found.boxes[0, 2:] - found.boxes[0, :2]).tolist()
    assert predict("in", "--json", "truth.json") == 2
    assert json.loads(Path("truth.json").read_text()) == data


def test_pictures_mirror_the_tree_and_are_not_read_back(capsys):
    for _ in range(2):
        assert predict("in", "--draw", "in/drawn") == 0
        assert len(records(capsys.readouterr().out)) == len(NAMES)
    drawn = {path.as_posix()[9:] for path in Path("in/drawn").rglob("[!.]*.*")}
    assert drawn == {"001.png", "a é.PNG", "no extension.png", "sub/001.png"}
    picture, image = (np.asarray(Image.open(f"{top}/001.png")) for top in ("in/drawn", "in"))
    assert picture.shape == image.shape and (picture != image).any()


def test_pictures_never_replace_the_users_images():
    before = [Path(name).read_bytes() for name in NAMES]
    assert predict("in", "--draw", "in") == 2
    assert predict(NAMES[0], "--draw", "in/sub") == 2
    assert [Path(name).read_bytes() for name in NAMES] == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent"], "absent does not exist"),
        (["empty"], "no images in empty"),
        (["in", "--json", "out.csv"], ".jsonl for JSON Lines"),
        (["in", "--score-threshold", "50"], "from 0 to 1"),
        (["in", "--proposals", "boxes.json"], "takes no proposals"),
    ],
)
def test_bad_options(words, message, capsys):
    Path("empty").mkdir()
    assert predict(*words) == 2
    captured = capsys.readouterr()
    assert message in captured.err and not captured.out


RESULT = '{"image_id": 1, "category_id": 1, "bbox": [1.0, 2.0, 3.0, 4.0], "score": 0.9}'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("out.json", '[{"id": 1, "data": {"image": "a.jpg"}}]\n'),
        ("out.json", f"[{RESULT}]"),
        ("out.json", f"[\n{RESULT}\n]\n"),
        ("out.json", "[]"),
        ("out.jsonl", '{"file": "a.jpg", "label": "cat"}\n'),
        ("out.jsonl", '{"file": "a.jpg", "error": "blurred"}\n'),
        ("out.jsonl", '{"file": "a", "height": 1, "width": 1, "detections": [{"class": 1}]}\n'),
        ("out.jsonl.partial", '{"file": "a.jpg", "lab'),
        ("out.json.partial", "notes\n"),
        ("out.json.progress", "half of the images are labelled\n"),
        ("out.json.progress", "7"),
    ],
)
def test_a_users_file_is_never_replaced(name, text, capsys):
    Path(name).write_text(text)
    assert predict(NAMES[0], "--json", ".".join(name.split(".")[:2])) == 2
    assert f"{name} would be replaced" in capsys.readouterr().err
    assert Path(name).read_text() == text
    assert {path.name for path in Path().iterdir()} == {"in", name}


def test_a_users_database_is_not_taken_for_progress():
    with closing(sqlite3.connect("out.json.progress")) as database:
        database.execute("CREATE TABLE done (name)")
    before = Path("out.json.progress").read_bytes()
    assert predict(NAMES[0], "--json", "out.json") == 2
    assert Path("out.json.progress").read_bytes() == before


@pytest.mark.parametrize(
    ("option", "name", "written"),
    [
        ("--json", "a.jsonl", "a.jsonl"),
        ("--json", "a.json", "a.json"),
        ("--csv", "a.csv", "a.csv"),
        ("--dataset", "a.json", "a.json"),
        ("--draw", "drawn", "drawn/001.png"),
    ],
)
def test_own_files_are_replaced_until_one_bit_is_edited(option, name, written, capsys):
    assert predict(NAMES[3], option, name) == predict(NAMES[0], option, name) == 0
    edited = bytearray(Path(written).read_bytes())
    edited[-20] ^= 1
    Path(written).write_bytes(edited)
    capsys.readouterr()
    assert predict(NAMES[0], option, name) == 2
    assert Path(written).read_bytes() == edited
    assert "has been edited" in (printed := capsys.readouterr()).err and not printed.out


def test_a_copy_of_own_results_and_the_runs_own_inputs_are_kept():
    assert predict(NAMES[0], "--dataset", "set.json") == 0
    shutil.copy("set.json", "copy.json")
    assert predict(NAMES[3], "--dataset", "copy.json") == 2
    assert predict(NAMES[0], "--annotations", "set.json", "--json", "set.json") == 2
    assert Path("set.json").read_bytes() == Path("copy.json").read_bytes()


@contextmanager
def interrupted_at(file):
    original = run._Run._work_out

    def interrupt(self, item):
        if Path(item.file) == Path(file):
            raise KeyboardInterrupt
        return original(self, item)

    with patch.object(run._Run, "_work_out", interrupt):
        yield


def test_a_data_set_resumes_with_more_inputs_and_redraws_what_is_gone():
    for name in ("in/sub/002.png", "in/sub/003.png"):
        shutil.copy(SHAPES, name)
    Path("in/sub/loop").unlink(missing_ok=True)
    with interrupted_at("in/sub/003.png"):
        assert predict("in/sub", "--dataset", "set.json") == 130
        assert predict("in/sub", "--csv", "a.csv", "--draw", "drawn") == 130
    assert run.predict(ARTIFACT, ["in/sub", NAMES[0]], dataset="set.json", threads=1).resumed == 2
    images = json.loads(Path("set.json").read_text())["images"]
    assert [one["file_name"] for one in images] == [f"sub/00{n}.png" for n in "123"] + ["001.png"]
    Path("drawn/001.png").unlink()
    assert run.predict(ARTIFACT, "in/sub", csv="a.csv", draw="drawn", threads=1).resumed == 1
    assert len(list(Path("drawn").glob("*.png"))) == 3


def test_unfinished_results_may_be_cut_short_but_not_edited():
    with interrupted_at(NAMES[2]):
        assert predict("in", "--json", "a.jsonl") == 130
    ours = (partial := Path("a.jsonl.partial")).read_bytes()
    for edited in (ours.replace(b"circle", b"square", 1), ours + b"checked\n"):
        partial.write_bytes(edited)
        assert predict("in", "--json", "a.jsonl") == 2 and partial.read_bytes() == edited
    partial.write_bytes(ours[:-9])
    assert run.predict(ARTIFACT, "in", json="a.jsonl", threads=1).resumed == 2


def test_a_second_run_is_told_to_wait_and_cannot_spoil_the_first(capsys):
    with results_file(Path("a.jsonl"), JsonLines(), "first") as first:
        first.write("{}", "a.png")
        assert predict("in", "--json", "a.jsonl") == 2
        assert "Wait" in (message := capsys.readouterr().err) and "elete" not in message
        if not WINDOWS:  # which deletes no open file
            Path("a.jsonl.progress").unlink()
        assert predict("in", "--json", "a.jsonl") == 2
    assert Path("a.jsonl").read_text() == "{}\n"


def test_a_data_set_holds_the_scores_that_are_drawn():
    scores = d2trace.load(ARTIFACT, threads=1)(NAMES[0]).scores
    outcome = run.predict(
        ARTIFACT, NAMES[0], dataset="set.json", draw_threshold=float(scores[2]), threads=1
    )
    entries = json.loads(Path("set.json").read_text())["annotations"]
    assert [entry["score"] for entry in entries] == scores[:3].tolist() != scores.tolist()
    assert outcome.counts.total() == 3


def test_by_default_a_data_set_leaves_out_what_a_picture_does(monkeypatch):
    outputs = {
        "boxes": np.float32([[0, 0, 200, 90], [210, 110, 300, 200]]),
        "scores": np.float32([0.5, 0.49]),
        "keypoints": np.float32([[[50.5, 60.5, 0.051], [150, 60, 0.049]]] * 2),
    }
    monkeypatch.setattr(Predictor, "__call__", lambda *_: Detections((300, 400), outputs))
    Image.new("RGB", (400, 300)).save("black.png")
    assert predict("black.png", "--dataset", "set.json", "--draw", "drawn") == 0
    (entry,) = json.loads(Path("set.json").read_text())["annotations"]
    assert (entry["keypoints"], entry["num_keypoints"]) == ([50, 60, 2, 0, 0, 0], 1)
    picture = np.asarray(Image.open("drawn/black.png"))
    assert picture[60, 50].any() and not picture[60, 150].any() and not picture[110:].any()


def test_the_users_images_under_the_pictures_folder_are_not_passed_over(capsys):
    Path(NAMES[3]).rename("in/sub/mine.png")
    assert predict("in", "--draw", "in/sub") == 2
    assert "mine.png" in capsys.readouterr().err


@pytest.mark.skipif(WINDOWS, reason="links need an administrator")
def test_each_image_is_found_once_and_has_its_own_picture():
    Path("in/alias").symlink_to("sub")
    Path("in/link.png").symlink_to("001.png")
    again = ["in/", "./in/001.png", os.path.abspath("in/sub"), "in/alias/001.png", "in/notes.txt"]
    expected = [NAMES[1], NAMES[0], "in/link.png", *NAMES[2:], "in/notes.txt"]
    assert list(find_images([NAMES[1], "in", *again])) == expected
    files = ["in/b", "in/b.png", "in/b.tif", "in/b.tif.png", "in/b.tif.png.png", "in/b.jpg"]
    for file in files:
        Path(file).touch()
    for lossless in (False, True):
        assert len(set(map(PictureFolder(Path("drawn"), files, lossless).path, files))) == 6


@pytest.mark.parametrize("step", ["read", "__call__"])
def test_an_image_that_runs_out_of_memory_fails_alone(step, monkeypatch):
    original, starved = getattr(Predictor, step), []
    huge, neighbour = (Image.open(NAMES[n]).width for n in (1, 2))

    def starve(self, image, *rest):
        width = self.read(image).shape[1] if step != "read" else original(self, image).shape[1]
        if width == huge or width == neighbour and neighbour not in starved:
            starved.append(width)
            raise MemoryError
        return original(self, image, *rest)

    monkeypatch.setattr(Predictor, step, starve)
    outcome = run.predict(ARTIFACT, "in", threads=1)
    assert ["detections" in one for one in outcome.records] == [True, False, True, True]
    assert "out of memory" in outcome.errors[0] and neighbour in starved


def test_an_entry_that_two_images_match_goes_to_neither(capsys):
    data = {"images": [{"id": 1, "file_name": "001.png"}], "categories": [{"id": 1}]}
    Path("truth.json").write_text(json.dumps(data))
    options = ["--annotations", "truth.json", "--category-ids", "1,none,none"]
    assert predict("in", "--json", "out.json", *options) == 2
    assert "both match" in capsys.readouterr().err and not Path("out.json").exists()
    assert predict(NAMES[0], "--json", "out.json", *options) == 0
    assert {one["category_id"] for one in json.loads(Path("out.json").read_text())} == {1}
    assert FileIndex({"a\\e\u0301.png": 7}, "proposals.json")["a/\xe9.png"] == 7


def test_a_class_under_another_name_is_not_dropped():
    categories = [{"id": 4, "name": "sofa"}, {"id": 9, "name": "cat"}]
    with pytest.raises(d2trace.InputError, match=r"(?s)sofa \(id 4\).*--category-ids 9,none,none"):
        match_categories(Labels(["cat", "couch", "bus"]), categories)
    categories = [{"id": 4, "name": " Dining_table"}, {"id": 9, "name": "Cat"}]
    assert match_categories(Labels(["cat", "Cat", "dining table"]), categories)[0] == [None, 9, 4]


def test_text_survives_an_ascii_locale(monkeypatch):
    plain = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = [ARTIFACT, NAMES[1], "--csv", "a.csv", "--json", "a.jsonl", "--dataset", "a.json"]
    subprocess.run([sys.executable, "-m", "d2trace", "predict", *words], env=plain, check=True)
    assert records(Path("a.jsonl").read_text())[0]["file"] == NAMES[1]
    assert json.loads(Path("a.json").read_text())["images"][0]["file_name"] == "a é.PNG"
    assert NAMES[1] in Path("a.csv").read_text("utf-8")

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    monkeypatch.setattr("d2trace.cli.predict.run", lambda _: print("正方形", flush=True) or 0)
    assert predict("in") == 0 and printed.getvalue().decode().strip() == "正方形"


def test_the_pixel_range_reaches_the_images(capsys):
    tifffile.imwrite("deep.tif", np.asarray(Image.open(SHAPES).convert("RGB"), np.uint16) * 16)
    assert predict("deep.tif", str(SHAPES), "--pixel-range", "0,4095") == 0
    deep, plain = records(capsys.readouterr().out)
    assert deep["detections"] == plain["detections"] != []


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_shared_options_do_not_clash(command):
    assert "--traceback" in parser_for(command).format_help()


def test_the_python_function(capsys):
    Path("in/b.jpg").write_text("not an image")
    outcome = run.predict(ARTIFACT, Path("in"), threads=1)
    assert (outcome.done, outcome.total, outcome.exit_status) == (4, 5, 2)
    assert f"in{os.sep}b.jpg" in outcome.errors[0] and not capsys.readouterr().out
    assert predict("in") == 2
    assert outcome.records == records(capsys.readouterr().out)
