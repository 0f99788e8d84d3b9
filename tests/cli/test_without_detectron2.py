"""A user's day on the machine that they deploy to. tools/test_machines.py runs it, emulated, with
the artifacts that it has exported and what they found where they were made."""

import csv
import http.client
import json
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import d2trace
from d2trace.cli.main import main

GIVEN = Path(os.environ.get("D2TRACE_ARTIFACTS", "")).resolve()
IMAGES = GIVEN / "data" / "images"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        "D2TRACE_ARTIFACTS" not in os.environ, reason="tools/test_machines.py runs it"
    ),
]
D2TRACE = [sys.executable, "-m", "d2trace"]


@pytest.fixture(scope="module", params=["fp32", "int8"])
def artifact(request, tmp_path_factory):
    return shutil.copytree(
        GIVEN / request.param, tmp_path_factory.mktemp("модель 1") / request.param
    )


@pytest.fixture(scope="module")
def images():
    return sorted(IMAGES.iterdir())


def assert_as_at_home(artifact, number, record):
    """Another processor rounds the sums of int8 in its own way."""
    home = json.loads((GIVEN / f"{artifact.name}.json").read_text())[number]
    pixels, score = (0.02, 1e-3) if artifact.name == "fp32" else (2, 0.05)
    found, expected = (sorted(r["detections"], key=lambda one: one["box"]) for r in (record, home))
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected):
        assert one["class_name"] == other["class_name"]
        assert one["box"] == pytest.approx(other["box"], abs=pixels)
        assert one["score"] == pytest.approx(other["score"], abs=score)


def test_this_machine_has_only_the_runtime():
    assert not any(map(find_spec, ["detectron2", "torch", "onnx"]))


def test_load(artifact, images):
    found = pickle.loads(pickle.dumps(d2trace.load(artifact)))(images[0])
    assert_as_at_home(artifact, 0, found.to_record())
    assert found.masks.shape == (len(found), 192, 256) and found.masks.any((1, 2)).all()


def test_verify_recorded(artifact, tmp_path, capsys):
    page = tmp_path / "отчёт.html"
    assert main(["verify", str(artifact), "--recorded", "--report", str(page)]) == 0
    assert f"by CPUExecutionProvider, in {artifact.name}" in capsys.readouterr().out
    assert "480x640" in page.read_text("utf-8")


def test_predict_takes_a_pattern_and_prints_any_letters(artifact, images, tmp_path):
    names = ["a [1] фото.png", "b 写真.png"]
    for image, name in zip(images, names):
        Image.open(image).save(tmp_path / name)
    words = ["*.png"] if sys.platform == "win32" else names  # as the shell hands them over
    done = subprocess.run(
        [*D2TRACE, "predict", str(artifact), *words], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    records = [*map(json.loads, done.stdout.splitlines())]
    assert [record["file"] for record in records] == names
    for number, record in enumerate(records):
        assert_as_at_home(artifact, number, record)
        assert all(one["class_name"] in done.stderr.decode() for one in record["detections"])


def test_predict_writes_each_kind_of_file_and_replaces_its_own(artifact, images, tmp_path):
    places = {"json": "r.jsonl", "csv": "r.csv", "dataset": "d.json", "draw": "рис", "masks": "m"}
    words = [f"--{option}={tmp_path / name}" for option, name in places.items()]
    for _ in range(2):
        assert main(["predict", str(artifact), str(images[0]), *words]) == 0
    record = json.loads((tmp_path / "r.jsonl").read_bytes())
    assert_as_at_home(artifact, 0, record)
    names = [one["class_name"] for one in record["detections"]]
    with open(tmp_path / "r.csv", encoding="utf-8-sig", newline="") as table:
        assert [row["class_name"] for row in csv.DictReader(table)] == names
    assert len(json.loads((tmp_path / "d.json").read_bytes())["annotations"]) == len(names)
    (picture,), (label_map,) = ((tmp_path / name).glob("[!.]*") for name in ("рис", "m"))
    assert Image.open(picture).size == (256, 192)
    assert len(np.unique(Image.open(label_map))) == len(names) + 1


def test_eval(artifact, capsys):
    ids = ",".join(
        str(one["id"]) for one in json.loads((GIVEN / "labels.json").read_text())["categories"]
    )
    words = ["--annotations", GIVEN / "labels.json", "--images", IMAGES, "--category-ids", ids]
    assert main(["eval", *map(str, [artifact, *words]), "--as-json"]) == 0
    (scores,) = json.loads(capsys.readouterr().out).values()
    assert scores["bbox"]["AP50"] > 90 and scores["segm"]["AP50"] > 90


def test_bench(artifact, images, capsys):
    words = ["--no-eager", "--rounds", "1", "--image", str(images[0])]
    assert main(["bench", str(artifact), *words]) == 0
    _, route, _, _, megabytes, _, _, found, _ = capsys.readouterr().out.splitlines()[-1].split("|")
    assert route.strip() == f"onnx, {artifact.name}" and int(megabytes) > 20 and int(found) > 0


def test_serve(artifact, images):
    command = [*D2TRACE, "serve", str(artifact), "--port", "0", "--workers", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            line = next(line for line in server.stderr if line.startswith("serving on"))
            with closing(http.client.HTTPConnection(line.split("//")[1].strip())) as client:
                answers = []
                for body in (b"no image", images[1].read_bytes()):
                    client.request("POST", "/predict", body)
                    answers.append((answer := client.getresponse(), json.loads(answer.read())))
        finally:
            server.kill()
    assert [answer.status for answer, _ in answers] == [400, 200]
    assert_as_at_home(artifact, 1, answers[1][1])
