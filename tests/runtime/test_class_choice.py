import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

import d2trace
from d2trace.cli.main import main
from d2trace.cli.values import thresholds
from d2trace.errors import InputError
from d2trace.manifest import Labels, Manifest, TensorSpec
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.class_choice import ClassChoice
from tests.paths import DATA

ARTIFACT = DATA / "v1/onnx"  # exported with a threshold of 0.5


def scores_of(found, label):
    return found.scores[found.classes == label].tolist()


def test_each_class_gets_what_its_own_threshold_gives():
    low, usual = (d2trace.load(ARTIFACT, score_threshold=one)(DEMO_IMAGE) for one in (0.003, None))
    cut = float(np.mean(scores_of(usual, 1)[-2:]))
    predictor = d2trace.load(ARTIFACT, score_threshold={"circle": 0.003, 1: cut})
    for found in (predictor(DEMO_IMAGE), pickle.loads(pickle.dumps(predictor))(DEMO_IMAGE)):
        assert scores_of(found, 0) == scores_of(low, 0) != scores_of(usual, 0)
        assert scores_of(found, 1) == scores_of(usual, 1)[:-1] != []
        assert scores_of(found, 2) == scores_of(usual, 2) != scores_of(low, 2)
        assert len(found.masks) == len(found)
    raised = predictor(DEMO_IMAGE, score_threshold=0.5)
    assert [scores_of(raised, n) for n in (0, 1)] == [scores_of(usual, 0), scores_of(found, 1)]


def test_predict_keeps_the_chosen_classes(capsys):
    everything = d2trace.load(ARTIFACT)(DEMO_IMAGE)
    words = ["--classes", "triangle, circle", "--score-threshold", "circle=1"]
    assert main(["predict", str(ARTIFACT), str(DEMO_IMAGE), *words]) == 0
    found = json.loads(capsys.readouterr().out)["detections"]
    assert [one["score"] for one in found] == scores_of(everything, 2) != []


def test_names_with_commas_signs_and_digits_stay_names():
    assert thresholds("a,b=0.7, x=y=1e-2") == {"a,b": 0.7, "x=y": 0.01}
    manifest = replace(Manifest.read(ARTIFACT), labels=Labels(["a,b", "0", "a"]))
    assert ClassChoice.of(manifest, None, "a,b,0").kept == [0, 1]
    assert ClassChoice.of(manifest, None, ["a", 0]).kept == [2, 0]
    with pytest.raises(InputError, match="no class '2'"):
        ClassChoice.of(manifest, None, "2")
    assert ClassChoice.of(replace(manifest, labels=Labels()), None, "2").kept == [2]


@pytest.mark.parametrize("text", ["a=0.5,b", "a=0.5,a=0.6", "a=high", "0,5"])
def test_a_threshold_that_cannot_be_read_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        main(["serve", str(ARTIFACT), "--score-threshold", text])
    assert "cat=0.7,dog=0.3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["Circle"]}, "Did you mean circle"),
        ({"classes": [3]}, "It has: circle, square, triangle"),
        ({"classes": []}, "no class was chosen"),
        ({"score_threshold": {"circle": 70}}, "from 0 to 1"),
        ({"score_threshold": {"circle": 0.6, 0: 0.7}}, "two score thresholds"),
    ],
)
def test_bad_choices_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        d2trace.load(ARTIFACT, **options)


def test_what_the_file_cannot_do_is_refused():
    manifest = Manifest.read(ARTIFACT)
    fixed = replace(manifest, thresholds={"fixed_score": 0.5})
    assert ClassChoice.of(fixed, {"circle": 0.9}, None).threshold is None
    assert ClassChoice.of(fixed, {"circle": 0.1}, None).threshold == 0.1  # which `load` refuses
    manifest.outputs.append(TensorSpec("panoptic", "int32", ["height", "width"]))
    with pytest.raises(InputError, match="label maps would still show"):
        ClassChoice.of(manifest, None, "circle")
