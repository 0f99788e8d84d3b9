"""`Detections` as a sequence, and the ways in and out of a predictor."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import d2trace
from d2trace.manifest import Labels
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime import captions
from d2trace.runtime.detections import Detections
from d2trace.runtime.polygons import polygons_of
from tests.paths import DATA

V1 = DATA / "v1"


@pytest.fixture(scope="module")
def predictor():
    return d2trace.load(V1 / "onnx", threads=1)


@pytest.fixture(scope="module")
def found(predictor):
    return predictor(DEMO_IMAGE)


def test_rows_are_chosen_by_mask_list_slice_and_number(found):
    is_first = found.classes == found.classes[0]
    assert 0 < is_first.sum() < len(found)
    for rows in (is_first, [2, 0], slice(1, 3), []):
        np.testing.assert_array_equal(found[rows].boxes, found.boxes[rows])
        np.testing.assert_array_equal(found[rows].masks, found.masks[rows])
    assert [one.score for one in found] == found.scores.tolist()
    assert found[-1].class_name == found.labels.class_names[found.classes[-1]]
    np.testing.assert_array_equal(found[1].mask, found.masks[1])
    with pytest.raises(IndexError):
        found[len(found)]


def test_what_describes_the_image_stays_and_segments_follow_their_rows():
    outputs = {
        "boxes": np.zeros((2, 4)),
        "scores": np.array([0.9, 0.8]),
        "colour": np.arange(2),
        "segments": np.array([[1, 1, 0, 0, 5], [2, 1, 0, 1, 5], [3, 0, 4, -1, 5]]),
    }
    second = Detections((4, 4), outputs, per_image=["colour"])[[1]]
    assert second.image_extras["colour"].tolist() == [0, 1]
    assert [segment.get("score") for segment in second.segments] == [None, 0.8, None]


def test_bytes_files_and_a_threshold_for_one_call(predictor, found):
    content = DEMO_IMAGE.read_bytes()
    for source in (content, io.BytesIO(content)):
        assert predictor(source).to_record() == json.loads(json.dumps(found.to_record()))
    cut = float(found.scores[1:3].mean())
    assert len(predictor(content, score_threshold=cut)) == 2 < len(predictor(content))
    with pytest.raises(d2trace.InputError, match="from 0.5 to 1"):
        predictor(content, score_threshold=0.1)


def test_polygons_give_back_a_mask_with_holes_and_pieces():
    mask = np.random.default_rng(0).random((12, 14)).repeat(3, 0).repeat(3, 1) > 0.35
    polygons = [points.ravel().tolist() for points in polygons_of(5, 7, mask)]
    decoded = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, 50, 60)))
    whole = np.pad(mask, ((5, 9), (7, 11)))
    assert (decoded != whole).sum() <= 0.01 * whole.sum()
    assert polygons_of(0, 0, np.zeros((3, 3), bool)) == []


def test_supervision_takes_them(found):
    import supervision

    theirs = found.to_supervision()
    np.testing.assert_array_equal(theirs.mask, found.masks)
    assert theirs["class_name"].tolist() == [one.class_name for one in found]
    height, width = found.image_size
    zone = supervision.PolygonZone(np.array([[0, 0], [width, 0], [width, height], [0, height]]))
    assert zone.trigger(theirs).all() and len(found[[]].to_supervision()) == 0


def test_weak_detections_are_not_drawn_and_touching_ones_differ():
    boxes = np.array([[20, 40, 60, 80], [60, 40, 100, 80], [120, 40, 160, 80]], np.float32)
    outputs = {
        "boxes": boxes,
        "scores": np.array([0.9, 0.8, 0.1]),
        "mask_probs": np.ones((3, 4, 4)),
    }
    found, black = Detections((100, 200), outputs, Labels(["a"])), np.zeros((100, 200, 3), np.uint8)
    first, second, weak = np.asarray(found.draw(black))[70, [40, 80, 140]].astype(int)
    assert first.any() and np.abs(first - second).max() > 15 and not weak.any()
    assert np.asarray(found.draw(black, threshold=0))[70, 140].any()


def test_a_name_gets_a_font_that_has_its_letters(monkeypatch):
    import matplotlib

    fonts = Path(matplotlib.get_data_path(), "fonts", "ttf")
    monkeypatch.setattr(captions, "_USUAL_FONTS", [str(fonts / "cmr10.ttf")])
    monkeypatch.setattr(captions, "_suggested", lambda letters: [str(fonts / "DejaVuSans.ttf")])
    assert captions.font_for.__wrapped__(frozenset("клетка"), 12).getname()[0] == "DejaVu Sans"
    assert captions.font_for.__wrapped__(frozenset(), 12).getname()[0] == "cmr10"


def test_dim_16_bit_data_is_reported_and_broken_exif_is_passed_over(predictor, found, tmp_path):
    Image.fromarray(np.full((9, 9), 4095, np.uint16)).save(tmp_path / "dim.png")
    with pytest.raises(d2trace.InputError, match="--pixel-range"):
        predictor(tmp_path / "dim.png")
    Image.open(DEMO_IMAGE).save(tmp_path / "exif.png", exif=b"Exif\0\0not a TIFF header")
    assert predictor(tmp_path / "exif.png").scores.tolist() == found.scores.tolist()


def test_an_image_that_cannot_fit_in_memory_is_refused_at_once(predictor, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 4096)
    with pytest.raises(d2trace.InputError, match="(?s)needs about.*--tile"):
        predictor(np.zeros((700, 700, 3), np.uint8))


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_unless_the_user_has_set_it(given, expected, monkeypatch):
    from d2trace.formats.base import require_extra

    monkeypatch.setattr(os, "environ", dict(given))
    require_extra("onnx")
    assert os.environ == {"ORT_DISABLE_TELEMETRY": expected, "OPENVINO_TELEMETRY_OPTOUT": "1"}
