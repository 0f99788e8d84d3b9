import copy
import json
import random
from dataclasses import asdict

import pytest

from d2trace.errors import InputError
from d2trace.manifest import MANIFEST_NAME, Labels, Manifest, TensorSpec

NAMES = ["1", "007", "null", "1e3", "é", "细胞", 'a"b\\', "two\nlines", "<b>", "", "\udce9"]


def make(seed):
    chance = random.Random(seed)
    return Manifest(
        format="onnx",
        inputs=[TensorSpec("image", "uint8", ["H", "W", 3])],
        outputs=[TensorSpec(chance.choice(NAMES), "float32", ["N", 4], "detection")],
        labels=Labels(chance.choices(NAMES, k=5), chance.sample(range(99), 5), skeleton=[[0, 1]]),
        batch=chance.choice([None, 1, 8]),
        static=chance.choice([None, [640, 480]]),
        thresholds={"score": chance.random(), "limit": 100},
        source={"weights": chance.choice(NAMES), "overrides": [None, 1]},
        checksums={"model.onnx": "00"},
        verification=chance.choice([None, {"passed": True}]),
    )


def read(folder, content, encoding="utf-8"):
    (folder / MANIFEST_NAME).write_text(json.dumps(content), encoding=encoding)
    return Manifest.read(folder)


def test_round_trip(tmp_path):
    for seed in range(50):
        make(seed).write(tmp_path)
        assert Manifest.read(tmp_path) == make(seed)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_unknown_keys(tmp_path, encoding):
    assert read(tmp_path, {**asdict(make(0)), "added_later": 1}, encoding) == make(0)


def test_a_changed_value_is_read_as_written_or_refused(tmp_path):
    chance, refused = random.Random(0), 0
    for _ in range(300):
        content = copy.deepcopy(asdict(make(0)))
        holder = chance.choice([content, content["labels"], content["outputs"][0]])
        holder[chance.choice(list(holder))] = chance.choice([None, 3, "x", [None], [[]], True, 1.5])
        try:
            assert asdict(read(tmp_path, content)) == content
        except InputError as error:
            assert MANIFEST_NAME in str(error)
            refused += 1
    assert 200 < refused < 300


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2, "outputs": "new"}, "version 2.*\n  Upgrade"),
        ({"labels": {"class_names": [1]}}, r"class_names\[0\] cannot be 1"),
        ({"inputs": [{}]}, "name is missing"),
        ({"checksums": {"../model.onnx": "00"}}, "not a file in the folder"),
        ({"static": [640]}, "height and a width"),
        ({"batch": 0}, "1 or more"),
    ],
)
def test_errors_name_the_cause(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, {**asdict(make(0)), **change})


def test_what_is_not_an_artifact(tmp_path):
    with pytest.raises(InputError, match="holds no manifest.json"):
        Manifest.read(tmp_path)
    (tmp_path / MANIFEST_NAME).write_text('{"format_version": 1, "for')
    cases = {"": "not a usable", "absent": "does not exist", MANIFEST_NAME: "is a file"}
    for name, message in cases.items():
        with pytest.raises(InputError, match=message):
            Manifest.read(tmp_path / name)
