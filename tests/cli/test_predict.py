import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import d2trace
from d2trace.bulk import run
from d2trace.cli.main import main
from d2trace.runtime.predictor import Predictor

ROOT = Path(__file__).parents[2]
ARTIFACT = ROOT / "tests/data/v1/onnx"
SHAPES = ROOT / "d2trace/demo/shapes.png"
NAMES = ["in/001.png", "in/a é.PNG", "in/no extension", "in/sub/001.png"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/sub").mkdir(parents=True)
    shapes = Image.open(SHAPES)
    for step, name in enumerate(NAMES):
        shapes.crop((4 * step, 0, *shapes.size)).save(name, "PNG")
    Path("in/notes.txt").write_text("not an image")
    Path("in/._001.png").write_text("left by macOS")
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
    assert "error: in/b.jpg" in capsys.readouterr().err
    assert [path.name for path in Path("new").iterdir()] == ["out.jsonl"]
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
    drawn = {path.as_posix()[9:] for path in Path("in/drawn").rglob("*.*")}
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


@pytest.mark.parametrize("name", ["out.jsonl", "out.json"])
def test_own_results_are_replaced_and_a_copy_that_a_script_rewrote_is_not(name):
    assert predict(NAMES[0], "--json", name) == predict(NAMES[0], "--json", name) == 0
    ours = Path(name).read_text()
    Path(f"{name}.partial").write_text(ours[:-9] if name == "out.json" else ours + '{"fi')
    assert predict(NAMES[0], "--json", name) == 0
    assert Path(name).read_text() == ours
    edited = ours.replace('"score"', '"checked": true, "score"')
    Path(name).write_text(edited)
    assert predict(NAMES[0], "--json", name) == 2
    assert Path(name).read_text() == edited != ours


def test_the_python_function(capsys):
    Path("in/b.jpg").write_text("not an image")
    outcome = run.predict(ARTIFACT, Path("in"), threads=1)
    assert (outcome.done, outcome.total, outcome.exit_status) == (4, 5, 2)
    assert "in/b.jpg" in outcome.errors[0] and not capsys.readouterr().out
    assert predict("in") == 2
    assert outcome.records == records(capsys.readouterr().out)
