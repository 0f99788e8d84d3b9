import numpy as np
import pytest
from PIL import Image

import d2trace
from d2trace.cli.main import main
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.bulk.label_maps import label_map
from d2trace.runtime.detections import Detections
from tests.paths import DATA

ARTIFACT = DATA / "v1/onnx"


def test_predict_writes_the_number_of_each_detection_and_replaces_only_its_own(tmp_path, capsys):
    (photos := tmp_path / "photos").mkdir()
    for name in ("a.bmp", "b.bmp", "b.png"):
        Image.open(DEMO_IMAGE).save(photos / name)
    words = ["predict", ARTIFACT, photos, "--json", tmp_path / "found.jsonl"]
    words = list(map(str, [*words, "--draw", photos / "drawn", "--masks", photos / "maps"]))
    assert main(words) == main(words) == 0
    assert capsys.readouterr().err.count("3 of 3 images done") == 2
    written = sorted(file.name for file in (photos / "maps").iterdir())
    assert written == ["a.png", "b.bmp.png", "b.png"]

    labels, found = np.array(Image.open(photos / "maps/a.png")), d2trace.load(ARTIFACT)(DEMO_IMAGE)
    expected = np.where(found.masks.any(0), found.masks.argmax(0) + 1, 0)  # the surest is first
    assert labels.max() == len(found) > 2 and (labels == expected).all()

    Image.new("L", (4, 4)).save(photos / "maps/a.png")
    assert main(words) == 2 and "a.png would be replaced" in capsys.readouterr().err
    with pytest.raises(d2trace.InputError, match="Give each its own"):
        d2trace.predict(ARTIFACT, DEMO_IMAGE, draw=tmp_path / "x", masks=tmp_path / "x")


def test_semantic_maps_hold_classes_and_panoptic_ones_cocos_colours(tmp_path):
    def written(**outputs):
        label_map(Detections((1, 3), outputs), 0.5).save(tmp_path / "map.png")
        return np.array(Image.open(tmp_path / "map.png")).astype(int)

    for classes in ([[0, 7, 255]], [[0, 7, 846]]):
        assert written(semantic=np.array(classes, np.int32)).tolist() == classes
    ids = np.array([[0, 3, 132_001]], np.int32)
    listed = written(panoptic=ids, semantic=ids * 0, segments=np.zeros((0, 5), int))
    assert (listed @ [1, 256, 256**2] == ids).all()
    assert (written(panoptic=ids - 1) == listed).all()
