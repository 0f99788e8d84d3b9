import json
import shutil

import pytest

from d2trace.capture.detector.pillow_order import installed_order, when_height_loses_more
from d2trace.cli.main import main
from d2trace.models.zoo import DEMO_IMAGE
from tests.paths import DATA

ARTIFACT = DATA / "v1" / "onnx"
REGISTER = """
from detectron2.data.datasets import register_coco_instances
register_coco_instances("own_test_set", {{}}, {!r}, {!r})
"""


@pytest.mark.slow
def test_the_flags_of_export_model_py_work(tmp_path, capsys):
    import d2trace

    found = d2trace.load(ARTIFACT)(DEMO_IMAGE)
    height, width = found.image_size
    boxes = [[x, y, right - x, bottom - y] for x, y, right, bottom in found.boxes.tolist()]
    data = {
        "images": [{"id": 1, "file_name": DEMO_IMAGE.name, "height": height, "width": width}],
        "categories": [
            {"id": n + 1, "name": name} for n, name in enumerate(found.labels.class_names)
        ],
        "annotations": [
            {"id": n + 1, "image_id": 1, "bbox": box, "category_id": int(found.classes[n]) + 1}
            for n, box in enumerate(boxes)
        ],
    }
    (labels := tmp_path / "test.json").write_text(json.dumps(data))
    (code := tmp_path / "own_data.py").write_text(
        REGISTER.format(str(labels), str(DEMO_IMAGE.parent))
    )
    words = ["trace", "--config-file", "demo", "--format", "torchscript", "--run-eval"]
    words += ["--export-method", "tracing"]
    words += ["--import", code, "--sample-image", DEMO_IMAGE, "--output", tmp_path / "out"]
    words += ["MODEL.DEVICE", "cuda", "DATASETS.TEST", '("own_test_set",)']
    assert main(list(map(str, words))) == 0
    printed = capsys.readouterr()
    for part in ("model.ts (", "detections agree", "100.0", "next: d2trace predict"):
        assert part in printed.out
    assert "tracing" in printed.err
    assert main(["verify", str(tmp_path / "out"), "--trust-code"]) == 2
    assert "If you trust it, add: --import" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--format caffe2", "--format onnx"),
        ("--export-method caffe2_tracing", "Caffe2 was removed"),
        ("--sample-image missing.jpg", "missing.jpg"),
        ("--run-eval", "d2trace eval"),
        ("MODEL.ROI_HEADS.NUM_CLASSES 80", "MODEL.ROI_HEADS.NUM_CLASSES 3"),
    ],
)
def test_bad_input_has_status_2_and_a_next_step(words, advice, tmp_path, capsys):
    assert main(["trace", "--config", "demo", "--output", str(tmp_path / "o"), *words.split()]) == 2
    assert advice in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


def test_verify_rebuilds_the_model_and_notices_another_one(tmp_path, capsys):
    folder = str(shutil.copytree(ARTIFACT, tmp_path / "copy"))
    status = main(["verify", folder, "--sample-image", str(DEMO_IMAGE)])
    printed = capsys.readouterr()
    if installed_order() is when_height_loses_more:  # the frozen file has the earlier order
        assert status == 1 and "on tall" in printed.err and "Pillow" in printed.err
    else:
        assert status == 0 and "detections agree" in printed.out
    assert main(["verify", folder, "INPUT.FORMAT", "RGB"]) == 1


def test_bench_takes_several_artifacts(capsys):
    other = str(ARTIFACT.with_name("openvino"))
    words = ["bench", str(ARTIFACT), other, "--no-eager", "--rounds", "1", "--threads", "1"]
    assert main([*words, "--image", str(DEMO_IMAGE)]) == 0
    first, second = (line.split("|") for line in capsys.readouterr().out.splitlines()[-2:])
    assert second[1].strip() == f"{other}: openvino, fp32" and int(first[-2]) == int(second[-2]) > 2


def test_bench_runs_both_sides_on_the_same_work(capsys):
    assert (
        main(
            ["bench", str(ARTIFACT), "--image", str(DEMO_IMAGE), "--rounds", "1", "--threads", "1"]
        )
        == 0
    )
    eager, artifact = (line.split("|") for line in capsys.readouterr().out.splitlines()[-2:])
    assert (eager[1].strip(), artifact[1].strip()) == ("eager detectron2", "onnx, fp32")
    assert int(eager[-2]) == int(artifact[-2]) >= 3
