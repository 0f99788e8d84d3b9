import copy
import json
import logging
import random
from types import SimpleNamespace

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.evaluation.lvis_evaluation import _evaluate_predictions_on_lvis
from detectron2.utils.visualizer import Visualizer
from PIL import Image

import d2trace
from d2trace.cli.main import main
from d2trace.errors import InputError
from d2trace.evaluation.adapter import ArtifactModel
from d2trace.evaluation.coco_ap import evaluate, format_scores
from d2trace.evaluation.instances import to_instances, to_outputs
from d2trace.evaluation.lvis_rules import lvis_package
from d2trace.evaluation.matches import Matches
from d2trace.evaluation.truth import Truth, read_truth
from d2trace.manifest import Labels, Manifest, TensorSpec
from d2trace.runtime.coco import results as coco
from d2trace.runtime.coco.annotations import read_annotations
from d2trace.runtime.detections import Detections
from d2trace.runtime.images.reading import read_image
from tests.paths import ROOT

ARTIFACT = ROOT / "tests/data/v1/onnx"
SHAPES = ROOT / "d2trace/demo/shapes.png"
IDS = [3, 17, 40]


class NoisyModel:
    """Finds each object roughly, and some that are not there. A pixel says which image it is."""

    def __init__(self, found):
        self.found = found
        specs = [TensorSpec(key, "float32", list(v.shape)) for key, v in found[0].outputs.items()]
        self.manifest = Manifest(
            "onnx", [TensorSpec("image", "uint8", ["H", "W", 3])], specs, Labels(["a", "b", "c"])
        )

    read, tiling = staticmethod(read_image), None

    def __call__(self, image, proposals=None):
        return self.found[read_image(image)[0, 0, 0]]


@pytest.fixture
def scene(tmp_path):
    random = np.random.default_rng(0)
    categories = [{"id": number, "name": name} for number, name in zip(IDS, "abc")]
    data = {"info": {}, "images": [], "annotations": [], "categories": categories[::-1]}
    found = []
    for index in range(6):
        Image.new("RGB", (320, 300), (index, 0, 0)).save(tmp_path / f"{index}.png")
        image = {"id": 100 - index, "file_name": f"{index}.png", "height": 300, "width": 320}
        data["images"].append(image)
        starts, sizes = random.uniform(10, 130, (8, 2)), random.uniform(12, 150, (8, 2))
        classes = random.integers(0, 3, 8)
        points = np.ones((8, 17, 3))
        points[..., :2] = (starts[:, None] + sizes[:, None] * random.random((8, 17, 2))).round()
        for (x, y), (w, h), label, keypoints in zip(starts[:6], sizes, classes, points):
            data["annotations"].append(
                {
                    "id": len(data["annotations"]) + 1,
                    "image_id": image["id"],
                    "category_id": IDS[label],
                    "bbox": [x, y, w, h],
                    "area": w * h,
                    "iscrowd": 0,
                    "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]],
                    "keypoints": keypoints.ravel().tolist(),
                    "num_keypoints": 17,
                }
            )
        outputs = {
            "boxes": np.hstack([starts, starts + sizes]) + random.uniform(-5, 5, (8, 4)),
            "scores": random.random(8),
            "mask_probs": random.uniform(0.4, 1, (8, 7, 7)),
            "keypoints": points + random.normal(0, 3, points.shape),
        }
        outputs = {name: values.astype(np.float32) for name, values in outputs.items()}
        found.append(Detections((300, 320), {**outputs, "classes": classes}))
    (tmp_path / "truth.json").write_text(json.dumps(data))
    return NoisyModel(found), data


def detectron2_scores(model, folder):
    name = folder.name
    register_coco_instances(name, {}, str(folder / "truth.json"), str(folder))
    try:
        batches = [[entry] for entry in DatasetCatalog.get(name)]
        evaluator = COCOEvaluator(name, distributed=False, use_fast_impl=False)
        return inference_on_dataset(ArtifactModel(model), batches, evaluator)
    finally:
        DatasetCatalog.remove(name)
        MetadataCatalog.remove(name)


def assert_agree(scores, expected):
    assert scores.keys() == expected.keys()
    for task, metrics in scores.items():
        assert 5 < metrics["AP"] < 95
        for metric, value in metrics.items():
            if metric.startswith("F1"):  # detectron2 has none
                continue
            if value is None:
                assert np.isnan(expected[task][metric])
            else:
                assert value == pytest.approx(expected[task][metric], abs=1e-6)


def test_ap_is_coco_evaluators(scene, tmp_path):
    scores = evaluate(scene[0], tmp_path / "truth.json", tmp_path)["artifact"]
    assert list(scores) == ["bbox", "segm", "keypoints"]
    assert_agree(scores, detectron2_scores(scene[0], tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_sparse_file_from_windows_scores_the_same(scene, tmp_path, encoding):
    model, data = scene
    del data["info"]
    for entry in data["annotations"]:
        for key in ("id", "area", "iscrowd", "num_keypoints"):
            del entry[key]
    (tmp_path / "saved.json").write_text(json.dumps(data, indent=1), encoding, newline="\r\n")
    expected = evaluate(model, tmp_path / "truth.json", tmp_path)
    assert evaluate(model, tmp_path / "saved.json", tmp_path) == expected


def quoted(value):
    return [quoted(item) for item in value] if isinstance(value, list) else str(value)


@pytest.mark.parametrize(
    ("section", "edit"),
    [
        ("images", lambda entry: {"width": None, "height": 0}),
        ("images", lambda entry: {key: quoted(entry[key]) for key in ("id", "width", "height")}),
        ("images", lambda entry: {"id": float(entry["id"]), "width": 320.0}),
        ("categories", lambda entry: {"id": quoted(entry["id"])}),
        ("annotations", lambda entry: {key: quoted(value) for key, value in entry.items()}),
        ("annotations", lambda entry: dict.fromkeys(("id", "area", "iscrowd", "num_keypoints"))),
        ("annotations", lambda entry: {"iscrowd": "false", "area": 0, "bbox": []}),
        ("annotations", lambda entry: {"segmentation": entry["segmentation"][0]}),
    ],
)
def test_files_from_labelling_tools_score_as_the_clean_one(scene, tmp_path, section, edit):
    model, data = scene
    for entry in data[section][::2]:
        entry.update(edit(entry))
    (tmp_path / "saved.json").write_text(json.dumps(data))
    expected = evaluate(model, tmp_path / "truth.json", tmp_path)["artifact"]
    assert_agree(evaluate(model, tmp_path / "saved.json", tmp_path)["artifact"], expected)


def test_the_best_f1_and_its_threshold():
    boxes = [[20 * n, 0, 10, 10] for n in range(5)]
    objects = [
        {"id": n + 1, "image_id": 1, "category_id": 1, "bbox": box, "area": 100, "iscrowd": 0}
        for n, box in enumerate(boxes[:3])
    ]
    data = {"images": [{"id": 1}], "categories": [{"id": 1, "name": "007"}], "annotations": objects}
    results = [
        {"image_id": 1, "category_id": 1, "bbox": boxes[n], "score": score}
        for n, score in ((0, 0.9), (1, 0.7), (3, 0.5), (4, 0.3))
    ]
    metrics = Matches(Truth(data, {1: ""}, ["bbox"]), results, "bbox").metrics(details=True)
    assert (metrics["F1"], metrics["F1 threshold"]) == pytest.approx((80, 0.6))
    assert format_scores({"1e3": {"bbox": metrics}}).split()[-2:] == ["007", "66.34"]


def test_finding_nothing_scores_zero(scene, tmp_path):
    def blind(image):
        return Detections(image.shape[:2], {})

    scores = evaluate(scene[0], tmp_path / "truth.json", tmp_path, reference=blind)
    assert [metrics["AP"] for metrics in scores["eager"].values()] == [0, 0, 0]


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("images", {"file_name": "gone.png"}, "1 of the 6 images.*gone.png"),
        ("images", {"height": 320, "width": 300}, "0.png is 300x320"),
        ("images", {"id": 99}, "2 images have the id 99"),
        ("annotations", {"category_id": 4}, "category_id 4, not in categories"),
        ("annotations", {"bbox": [1, 2]}, 'no valid "bbox"'),
        ("annotations", {"segmentation": [[1, 2, "x"]]}, 'no valid "segmentation"'),
        ("annotations", {"segmentation": {"size": [3, 2], "counts": [2, 4]}}, "say 3x2"),
        ("annotations", {"keypoints": [1, 2, 2]}, "--keypoint-sigmas"),
    ],
)
def test_bad_annotations_are_refused(scene, tmp_path, section, change, message):
    model, data = scene
    data[section][0].update(change)
    (tmp_path / "truth.json").write_text(json.dumps(data))
    with pytest.raises(InputError, match=message):
        evaluate(model, tmp_path / "truth.json", tmp_path)


def test_keypoints_without_sigmas_leave_the_other_tasks(scene, tmp_path, caplog):
    model, data = scene
    (file := tmp_path / "truth.json").write_text(json.dumps(data))
    whole = evaluate(model, file, tmp_path)["artifact"]
    for entry in data["annotations"]:
        entry["keypoints"] = entry["keypoints"][:9]
    file.write_text(json.dumps(data))
    scores = evaluate(model, file, tmp_path)["artifact"]
    assert scores == {task: whole[task] for task in ("bbox", "segm")} and scores["bbox"]["AP"] > 5
    assert "no keypoints AP" in caplog.text and "--keypoint-sigmas" in caplog.text
    with pytest.raises(InputError, match="3 keypoints.*2 OKS sigmas"):
        evaluate(model, file, tmp_path, keypoint_sigmas=[0.1, 0.1])


def test_precision_and_recall_are_of_each_class():
    boxes = [[20 * n, 0, 10, 10] for n in range(5)]
    objects = [
        {"id": n + 1, "image_id": 1, "category_id": 1 + n // 4, "bbox": box, "area": 100}
        for n, box in enumerate(boxes)
    ]
    data = {"images": [{"id": 1}], "annotations": [{**one, "iscrowd": 0} for one in objects]}
    data["categories"] = [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]
    found = [{"image_id": 1, "category_id": 1, "bbox": boxes[n], "score": 0.9} for n in (0, 4)]
    metrics = Matches(Truth(data, {1: ""}, ["bbox"]), found, "bbox").precision_and_recall()
    shares = [metrics[kind + end] for end in ("", "-a", "-b") for kind in ("precision", "recall")]
    assert shares == [50, 20, 50, 25, None, 0]


def test_category_matching():
    categories = [{"id": 9, "name": "cat"}, {"id": 2, "name": "dog"}]

    def match(labels, chosen=None):
        return coco.match_categories(labels, categories, chosen)[0]

    assert match(Labels(["cat", "bus", "dog"], [2, 5, 9])) == [9, None, 2]
    assert match(Labels()) == [2, 9]
    assert match(Labels(class_ids=[9, 2])) == [9, 2]
    assert match(Labels(["chat", "chien"]), [9, 2]) == [9, 2]
    with pytest.raises(InputError, match="--category-ids"):
        match(Labels(["chat", "chien"], [2, 9]))


def test_visualizer_and_label_maps(scene):
    random.seed(0)  # the Visualizer may choose black
    np.random.seed(0)
    found = scene[0].found[0]
    picture = Visualizer(np.zeros((300, 320, 3))).draw_instance_predictions(to_instances(found))
    assert picture.get_image()[found.masks.any(0)].any(1).mean() > 0.9
    labels = np.array([[0, 2], [1, 2]], np.int32)
    maps = {"semantic": labels, "panoptic": labels, "segments": np.array([[2, 0, 2, -1, 2]])}
    outputs = to_outputs(Detections((2, 2), maps))
    assert "instances" not in outputs and outputs["sem_seg"].argmax(0).tolist() == labels.tolist()
    assert outputs["panoptic_seg"][1] == [{"id": 2, "isthing": False, "category_id": 2, "area": 2}]


def test_the_command_on_a_real_artifact(tmp_path, capsys):
    predictor = d2trace.load(ARTIFACT)
    found = predictor(SHAPES)
    (tmp_path / "shapes.png").symlink_to(SHAPES)
    names = found.labels.class_names
    ids = [5 + 7 * index for index in range(len(names))]
    entries = coco.to_results(found, 1, ids)[1:]  # The surest detection becomes a false one.
    for number, entry in enumerate(entries, 1):
        entry.update(id=number, iscrowd=0, area=entry["bbox"][2] * entry["bbox"][3])
    entries.append({**entries[0], "id": 999})  # An object that is missed.
    height, width = found.image_size
    data = {
        "info": {},
        "images": [{"id": 1, "file_name": "shapes.png", "height": height, "width": width}],
        "categories": [{"id": number, "name": name} for number, name in zip(ids, names)],
        "annotations": entries,
    }
    (tmp_path / "truth.json").write_text(json.dumps(data))
    words = ["eval", str(ARTIFACT), "--annotations", str(tmp_path / "truth.json")]
    words += ["--images", str(tmp_path)]
    assert main([*words, "--config", "demo", "--ema"]) == 2
    assert "holds no EMA weights" in capsys.readouterr().err
    assert main([*words, "--config", "demo", "--as-json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["eager"]["bbox"]["AP50"] > 5
    tiled = d2trace.evaluate(ARTIFACT, words[3], tmp_path, config="demo", tile=(360, 300))
    assert tiled["eager"]["bbox"] == pytest.approx(tiled["artifact"]["bbox"], abs=1e-3)
    assert tiled["eager"]["bbox"] != scores["eager"]["bbox"]
    assert (
        main([*words[:2], other := str(ARTIFACT.with_name("openvino")), *words[2:], "--as-json"])
        == 0
    )
    both = json.loads(capsys.readouterr().out)
    assert both[other]["bbox"] == pytest.approx(both[str(ARTIFACT)]["bbox"], abs=1e-3)
    assert main(words) == 0
    assert f"{scores['artifact']['segm']['AP']:.2f}" in capsys.readouterr().out
    assert_agree(scores["artifact"], detectron2_scores(predictor, tmp_path))


def measured(model, data, folder, **options):
    (folder / "edited.json").write_text(json.dumps(data))
    return evaluate(model, folder / "edited.json", folder, **options)["artifact"]


def test_every_detection_counts_unless_a_cap_is_asked_for(tmp_path, caplog):
    corners = np.array([[x, y] for x in range(0, 150, 10) for y in range(0, 100, 10)], np.float32)
    outputs = {"boxes": np.hstack([corners, corners + 8]), "classes": np.zeros(150, int)}
    model = NoisyModel([Detections((100, 150), outputs)])
    Image.new("RGB", (150, 100)).save(tmp_path / "a.png")
    objects = coco.to_results(model.found[0], 1, [1])
    data = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "a"}],
        "annotations": [{**entry, "id": number} for number, entry in enumerate(objects)],
    }
    assert measured(model, data, tmp_path)["bbox"]["AP"] == pytest.approx(100)
    assert "note:" not in caplog.text
    model.manifest.thresholds["max_detections"] = 120
    capped = measured(model, data, tmp_path, max_detections=100)
    assert capped["bbox"]["AP"] == pytest.approx(100 * 67 / 101) and "at most 120" in caplog.text
    with pytest.raises(InputError, match="1 or more"):
        measured(model, data, tmp_path, max_detections=0)


def test_an_lvis_file_gets_the_figures_of_lvis(scene, tmp_path, monkeypatch):
    model, data = scene
    by_coco = measured(model, data, tmp_path)
    del data["annotations"][::2]
    for number, image in enumerate(data["images"]):
        image.update(
            neg_category_ids=IDS[: number % 2], not_exhaustive_category_ids=IDS[number:][:1]
        )
    for category, frequency in zip(data["categories"], "rcf"):
        category["frequency"] = frequency
    handlers = list(logging.root.handlers)
    scores = measured(model, data, tmp_path, max_detections=6)
    assert list(scores) == ["bbox", "segm"] and logging.root.handlers == handlers
    assert "APr" in format_scores({"a": scores}) and "APr" not in format_scores({"a": by_coco})

    lvis = lvis_package()
    monkeypatch.setattr(np, "float", float, raising=False)
    results = [
        entry
        for found, image in zip(model.found, data["images"])
        for entry in coco.to_results(found, image["id"], IDS)
    ]
    expected = {
        task: _evaluate_predictions_on_lvis(
            lvis.LVIS(tmp_path / "edited.json"), copy.deepcopy(results), task, 6
        )
        for task in scores
    }
    for task, metrics in scores.items():
        stated = {name: -100 if value is None else value for name, value in metrics.items()}
        assert stated == pytest.approx(expected[task]) and metrics["AP"] > 5
    model.found = [Detections((300, 320), {})] * 6
    assert measured(model, data, tmp_path)["segm"]["AP"] == 0


@pytest.mark.parametrize("shape", [[[1, 1, 4, 3]], [[]], [], [1, 1], [[1, 1, 4, 3, 2, 2, 5]]])
def test_a_stray_click_changes_no_mask_or_keypoint_figure(scene, tmp_path, caplog, shape):
    model, data = scene
    clean = measured(model, data, tmp_path)
    data["annotations"][0]["segmentation"].insert(0, [5, 5, 6, 6])
    stray = {"image_id": 100, "category_id": 3, "segmentation": shape}
    data["annotations"].append({**stray, "bbox": [1, 1, 3, 2]})
    data["annotations"].append({**stray, "segmentation": [[1, 1]]})
    scores = measured(model, data, tmp_path)
    assert [scores[task] == clean[task] for task in scores] == [False, True, True]
    assert "leaves out 1 of 37" in caplog.text and "left out: 1" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"), [({"iscrowd": 1}, "iscrowd"), ({"bbox": [0.1, 0, 0.5, 1]}, "in pixels")]
)
def test_labels_that_cannot_be_measured(scene, tmp_path, change, cause):
    model, data = scene
    for entry in data["annotations"]:
        entry.update(change)
    with pytest.raises(InputError, match=cause):
        measured(model, data, tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "tool"),
    [
        ("a.json", '{"a.png9": {"filename": "a.png", "regions": []}}', "VIA"),
        ("a.json", '{"_via_settings": {}, "_via_img_metadata": {}}', "VIA"),
        ("a.json", '{"shapes": [], "imagePath": "a.png"}', "labelme"),
        ("a.json", '[{"data": {}, "annotations": []}]', "Label Studio"),
        ("a.json", '[{"image_id": 1, "score": 0.5}]', "results"),
        ("a.xml", "<annotation/>", "Pascal VOC"),
        ("a.txt", "0 0.5 0.5 0.1 0.1", "YOLO"),
        ("a.json", "7", "expected an object"),
    ],
)
def test_other_kinds_of_labels_are_named(tmp_path, name, content, tool):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{tool}"):
        read_annotations(tmp_path / name)


def test_an_rpn_gives_what_its_evaluator_reads():
    boxes, logits = np.array([[0, 0, 4, 4]], np.float32), np.array([2], np.float32)
    found = to_outputs(Detections((9, 9), {"boxes": boxes, "objectness_logits": logits}))
    assert found["proposals"].proposal_boxes.tensor.tolist() == boxes.tolist()
    assert found["proposals"].objectness_logits.tolist() == [2]

    def rpn(*_, **__):
        return Detections((9, 9), {"boxes": boxes, "objectness_logits": logits})

    rpn.manifest = SimpleNamespace(thresholds={}, inputs=[])
    (outputs,) = ArtifactModel(rpn)([{"file_name": "a.png", "height": 9, "width": 9}])
    assert list(outputs) == ["proposals"]


def test_the_numbers_of_rle_may_be_in_quotes(tmp_path):
    masks = [{"size": ["4", 4.0], "counts": counts} for counts in ("448", ["4", 4.0, "8"])]
    data = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": one} for one in masks],
    }
    (tmp_path / "a.png").touch()
    (tmp_path / "truth.json").write_text(json.dumps(data))
    entries = read_truth(tmp_path / "truth.json", tmp_path, {"mask"}).data["annotations"]
    assert [entry["bbox"] for entry in entries] == [[1, 0, 1, 4]] * 2
