"""A score threshold gives what the model gives when built with it, or is refused."""

import pickle

import pytest
from detectron2.config import LazyCall, LazyConfig

import d2trace
from d2trace import InputError
from d2trace.capture.threshold.setting import resolve_at
from d2trace.capture.working_copy import working_copy
from d2trace.models.scenes import drawn_scene
from d2trace.settings import ModelOptions
from d2trace.verify.detector.reference import Reference
from tests.capture.threshold import thresholds
from tests.capture.threshold.thresholds import KEY, config_of
from tests.parity import assert_same
from tests.paths import DATA
from tests.toy import toy

IMAGE = drawn_scene(64, 64)
COPIES = ["Copies", "Derives", "InABuffer", "InAFunction", "InAGlobal", "ReadsItsConfig"]
A_LINE = r"thresholds\.py:\d+"
RANDOM = {"random_weights": True}


def built(cls, threshold=0.5):
    return d2trace.build_model(config_of(cls, threshold), **RANDOM)


def exported(cls, folder, **options):
    return d2trace.export(config_of(cls), folder, verify=False, **RANDOM, **options)


def middle_score(cls):
    """One that parts the detections."""
    found = Reference(built(cls, 0.0))(IMAGE)
    return round(float(found.scores[4:6].mean()), 4)


@pytest.mark.parametrize("name", [*COPIES, "LooksItUp", "WritesItDown"])
def test_a_threshold_with_a_second_use_is_set_at_export_and_then_fixed(name, tmp_path):
    cls, threshold = getattr(thresholds, name), middle_score(thresholds.Configured)
    exported(cls, tmp_path, score_threshold=threshold)
    predictor = d2trace.load(tmp_path, score_threshold=threshold)
    assert 0 < assert_same(built(cls, threshold), IMAGE, predictor(IMAGE)) < 12
    with pytest.raises(InputError, match=A_LINE):
        d2trace.load(tmp_path, score_threshold=0.1)
    with pytest.raises(InputError, match=A_LINE):
        predictor(IMAGE, score_threshold=0.99)


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("name", COPIES)
def test_a_live_model_with_a_copy_is_refused_another_threshold(name, has_config):
    model = built(getattr(thresholds, name), 0.4)
    model = model if has_config else pickle.loads(pickle.dumps(model))
    with pytest.raises(InputError, match=A_LINE):
        d2trace.trace(model, score_threshold=0.1)
    assert model.cutoff() == pytest.approx(0.44 if name == "Derives" else 0.4)


@pytest.mark.parametrize("name", ["Configured", "CountsTheRest"])
def test_at_load_and_for_one_call_it_is_the_threshold_of_the_config(name, tmp_path):
    cls, threshold = getattr(thresholds, name), middle_score(thresholds.Configured)
    exported(cls, tmp_path, score_threshold=0.0)
    predictor, model = d2trace.load(tmp_path), built(cls, threshold)
    at_load = d2trace.load(tmp_path, score_threshold=threshold)(IMAGE)
    for found in (at_load, predictor(IMAGE, score_threshold=threshold)):
        assert 0 < assert_same(model, IMAGE, found) < len(predictor(IMAGE))


def test_a_copy_that_was_added_to_a_live_model_is_found():
    model = built(thresholds.Configured, 0.4)
    assert resolve_at(None, model, None, ModelOptions())[1].threshold_copy is None
    model.cutoff = model.test_score_thresh
    assert "`cutoff`" in resolve_at(None, model, None, ModelOptions())[1].threshold_copy


def test_an_earlier_stage_keeps_its_own_threshold():
    copy = working_copy(toy(thresholds.EarlierStage), 0.2, False)
    assert (copy.test_score_thresh, copy.last.test_score_thresh) == (0.7, 0.2)


@pytest.mark.parametrize("name", ["SCORE_THRESH_TEST", "NMS_THRESH_TEST"])
def test_an_override_of_another_head_is_refused(name):
    cfg, idle = config_of(thresholds.Configured), f"MODEL.RETINANET.{name}"
    with pytest.raises(InputError, match=f"{idle} has no effect") as raised:
        resolve_at(None, cfg, None, ModelOptions(**{**RANDOM, "overrides": [idle, 0.7]}))
    assert (KEY in str(raised.value)) == (name == "SCORE_THRESH_TEST")
    model, _ = resolve_at(
        None, cfg, None, ModelOptions(**{**RANDOM, "overrides": [f"MODEL.ROI_HEADS.{name}=0.7"]})
    )
    assert 0.7 in (model.test_score_thresh, model.wide)


@pytest.mark.parametrize(("least", "expected"), [("${.threshold}", 0.2), (0.5, 0.5)])
def test_a_python_config_shows_which_numbers_are_one_setting(least, expected):
    cfg = LazyConfig.load(str(DATA / "configs/fcos.py"))
    cfg.model = LazyCall(thresholds.WithArguments)(threshold=0.5, least=least)
    model, info = resolve_at(0.2, cfg, None, ModelOptions(**RANDOM))
    copy = working_copy(model, 0.2, False)
    assert (copy.test_score_thresh, copy.least) == (0.2, expected)
    assert (info.threshold_copy is None) == (expected == 0.5)
