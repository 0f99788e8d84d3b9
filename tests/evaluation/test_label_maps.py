"""mIoU and PQ, beside detectron2's own evaluators on the same results."""

import json
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_sem_seg
from detectron2.evaluation import COCOPanopticEvaluator, SemSegEvaluator
from PIL import Image

from d2trace.errors import InputError
from d2trace.evaluation.coco_ap import evaluate, format_scores
from d2trace.evaluation.instances import to_outputs
from d2trace.evaluation.region_scores import LABELLED_ONLY
from d2trace.manifest import Labels, Manifest, TensorSpec
from d2trace.models.config.placeholders import is_left_out
from d2trace.runtime.detections import Detections
from d2trace.runtime.images.reading import read_image

SIZE, IMAGES = (48, 64), 5
THINGS, STUFF = {4: "cat", 9: "dog"}, {20: "sky-other-merged", 31: "road"}
APART = Labels(["cat", "dog"], semantic_names=["things", "sky", "road"])
TOGETHER = Labels(semantic_names=["cat", "dog", "sky", "road"], label_divisor=1000)


class Replay:
    """Gives prepared results. The first pixel of an image says which."""

    read, tiling = staticmethod(read_image), None

    def __init__(self, labels, outputs):
        self.found = [Detections(SIZE, one, labels) for one in outputs]
        specs = [TensorSpec(name, "int32", list(one.shape)) for name, one in outputs[0].items()]
        self.manifest = Manifest(
            "onnx", [TensorSpec("image", "uint8", ["H", "W", 3])], specs, labels
        )

    def __call__(self, image, proposals=None):
        return self.found[image[0, 0, 0]]


def segments(seed, sloppy):
    """A map of segment numbers and each one's category: sky, road, four things and a gap."""
    places, slips = np.random.default_rng(seed), np.random.default_rng(seed + 99)
    numbers, categories = np.ones(SIZE, np.int32), {1: 20, 2: 31}
    numbers[20 + sloppy * slips.integers(-5, 6) :] = 2
    for number in range(3, 7):
        top, left = (places.integers(6, 28), 14 * number - 38) + sloppy * slips.integers(-3, 4, 2)
        numbers[top : top + 14, left : left + 11] = number
        categories[number] = (4, 9)[(number + sloppy * (slips.random() < 0.2)) % 2]
    numbers[: 3 + 2 * sloppy, :30] = 0
    return numbers, categories


def classes_of(numbers, categories, class_of, gap):
    return np.array([gap, *(class_of[one] for one in categories.values())], np.int32)[numbers]


@pytest.fixture
def data(tmp_path):
    for name in ("images", "maps", "panoptic_val", "annotations"):
        (tmp_path / name).mkdir()
    content = {"images": [], "annotations": []}
    content["categories"] = [
        {"id": id_, "name": name, "isthing": int(id_ in THINGS)}
        for id_, name in (THINGS | STUFF).items()
    ]
    for n in range(IMAGES):
        numbers, categories = segments(n, False)
        Image.new("RGB", SIZE[::-1], (n, 0, 0)).save(tmp_path / f"images/{n}.bmp")
        classes = classes_of(numbers, categories, {4: 0, 9: 0, 20: 1, 31: 2}, 255)
        Image.fromarray(classes.astype("u1")).save(tmp_path / f"maps/{n}.png")
        colours = np.dstack([numbers, numbers * 0, numbers]).astype("u1")
        Image.fromarray(colours).save(tmp_path / f"panoptic_val/{n}.png")
        listed = [
            {"id": k * 65537, "category_id": category, "iscrowd": int(k == 3 and n % 2)}
            | {"area": int((numbers == k).sum())}
            for k, category in categories.items()
        ]
        content["images"].append({"id": n + 7, "file_name": f"{n}.bmp"})
        entry = {"image_id": n + 7, "file_name": f"{n}.png", "segments_info": listed}
        content["annotations"].append(entry)
    (tmp_path / "annotations/panoptic_val.json").write_text(json.dumps(content))
    return tmp_path


def semantic_model(stray=False):
    maps = [classes_of(*segments(n, True), {4: 0, 9: 0, 20: 1, 31: 2}, 1) for n in range(IMAGES)]
    maps[0][-1, -1] += stray
    return Replay(Labels(semantic_names=[*"abcd"]), [{"semantic": one} for one in maps])


def panoptic_model(labels):
    outputs = []
    for n in range(IMAGES):
        numbers, categories = segments(n, True)
        if labels is TOGETHER:  # as Panoptic-DeepLab gives it
            index = {4: 0, 9: 1, 20: 2, 31: 3}
            ids = [-1, *(1000 * index[c] + k * (c in THINGS) for k, c in categories.items())]
            outputs.append({"panoptic": np.array(ids, np.int32)[numbers]})
            continue
        index = {4: 0, 9: 1, 20: 1, 31: 2}
        rows = [[k, c in THINGS, index[c], -1, (numbers == k).sum()] for k, c in categories.items()]
        semantic = semantic_model().found[n].semantic
        outputs.append({"semantic": semantic, "panoptic": numbers, "segments": np.array(rows)})
    return Replay(labels, outputs)


@pytest.fixture
def by_detectron2(data, monkeypatch):
    for name, kind in (("int", int), ("float", float)):  # v0.6 uses these aliases
        monkeypatch.setattr(np, name, kind, raising=False)
    DatasetCatalog.register(
        "maps", lambda: load_sem_seg(f"{data}/maps", f"{data}/images", "png", "bmp")
    )

    def run(make, model, **metadata):
        MetadataCatalog.get("maps").set(**metadata)
        (evaluator := make("maps")).reset()
        for n, found in enumerate(model.found):
            entry = {"file_name": f"{data}/images/{n}.bmp", "image_id": n + 7}
            evaluator.process([entry], [to_outputs(found)])
        return evaluator.evaluate()

    yield run
    DatasetCatalog.remove("maps")
    MetadataCatalog.pop("maps", None)


@pytest.mark.parametrize("stray", [False, True])
def test_miou_is_detectron2s(data, by_detectron2, stray):
    model = semantic_model(stray)
    ours = evaluate(model, data / "maps", data / "images", details=True)["artifact"]["sem_seg"]
    theirs = by_detectron2(SemSegEvaluator, model, stuff_classes=[*"abcd"], ignore_label=255)
    theirs = theirs["sem_seg"]
    assert 50 < theirs["mIoU"] < 95 and (LABELLED_ONLY in ours) == stray
    if stray and hasattr(SemSegEvaluator, "_mask_to_boundary"):  # git main
        ours["mIoU"] = ours[LABELLED_ONLY]
    for name in ("mIoU", "fwIoU", "mACC", "pACC", "IoU-a", "IoU-b", "IoU-c"):
        assert ours[name] == pytest.approx(theirs[name], abs=1e-9)
    assert ours["IoU-d"] is None


@pytest.mark.parametrize("labels", [APART, TOGETHER], ids=["panoptic_fpn", "deeplab"])
def test_pq_is_detectron2s(data, by_detectron2, labels, monkeypatch):
    # It is not on PyPI: the evaluator gets hotcoco's drop-in.
    if is_left_out("panopticapi") or find_spec("panopticapi") is None:
        from hotcoco import panoptic

        def id2rgb(ids):
            return np.dstack([ids >> shift & 255 for shift in (0, 8, 16)]).astype("u1")

        monkeypatch.setitem(sys.modules, "panopticapi.evaluation", panoptic)
        monkeypatch.setitem(sys.modules, "panopticapi.utils", SimpleNamespace(id2rgb=id2rgb))
    model, file = panoptic_model(labels), data / "annotations/panoptic_val.json"
    scores = evaluate(model, file, data / "images", details=True)
    theirs = by_detectron2(
        COCOPanopticEvaluator,
        model,
        thing_dataset_id_to_contiguous_id={4: 0, 9: 1},
        stuff_dataset_id_to_contiguous_id={20: 1, 31: 2} if labels is APART else {20: 2, 31: 3},
        panoptic_json=str(file),
        panoptic_root=str(data / "panoptic_val"),
        label_divisor=1000,
    )["panoptic_seg"]
    ours = scores["artifact"]["panoptic_seg"]
    assert len(theirs) == 9 and 10 < theirs["PQ_th"] < theirs["RQ_th"] < 95
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs, abs=1e-9)
    assert f"{ours['PQ-dog']:.2f}" in format_scores(scores)
    if labels is APART:  # the semantic labels follow from the panoptic ones
        from_maps = evaluate(model, data / "maps", data / "images", details=True)
        assert scores["artifact"]["sem_seg"] == from_maps["artifact"]["sem_seg"]


def saved_as(data, change):
    for file in (data / "maps").iterdir():
        change(np.array(Image.open(file))).save(file)


def with_palette(classes):
    (image := Image.fromarray(classes)).putpalette([(n * 37) % 256 for n in range(768)])
    return image


@pytest.mark.parametrize(
    ("change", "ids"),
    [
        (with_palette, None),
        (lambda classes: Image.fromarray(classes).convert("RGBA"), None),
        (lambda classes: Image.fromarray(np.where(classes > 9, np.uint16(65535), classes)), None),
        (lambda classes: Image.fromarray(classes + 1), [1, 2, 3, None]),
    ],
    ids=["palette", "grey in colour", "16 bits", "from 1"],
)
def test_label_maps_as_tools_save_them_give_the_same(data, change, ids):
    clean = evaluate(semantic_model(), data / "maps", data / "images")
    saved_as(data, change)
    assert evaluate(semantic_model(), data / "maps", data / "images", category_ids=ids) == clean


def test_labels_may_lie_among_the_images_or_have_cityscapes_names(data):
    clean = evaluate(semantic_model(), data / "maps", data / "images")
    maps = (data / "maps").rename(data / "images/gtFine")
    assert evaluate(semantic_model(), maps, data / "images") == clean
    for n in range(IMAGES):
        (data / f"images/{n}.bmp").rename(data / f"images/{n}_leftImg8bit.bmp")
        (maps / f"{n}.png").rename(maps / f"{n}_gtFine_labelTrainIds.png")
        Image.new("RGB", (4, 4)).save(maps / f"{n}_gtFine_color.png")
    assert evaluate(semantic_model(), maps, data / "images") == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda classes: with_palette(classes).convert("RGB"), "is in colour"),
        (lambda classes: Image.fromarray(classes * 2), "has the value 254"),
        (lambda classes: Image.fromarray((classes > 0) * np.uint8(255)), "--category-ids 0,255"),
        (lambda classes: Image.fromarray(classes[::2]), "annotations say 24x64"),
    ],
)
def test_label_maps_that_would_give_a_wrong_score_are_refused(data, change, message):
    saved_as(data, change)
    with pytest.raises(InputError, match=message):
        evaluate(semantic_model(), data / "maps", data / "images")


def test_labels_that_do_not_fit_are_refused(data):
    def refused(model, labels, message):
        with pytest.raises(InputError, match=message):
            evaluate(model, labels, data / "images")

    file = data / "annotations/panoptic_val.json"
    refused(semantic_model(), file, "Pass a folder of label maps")
    refused(Replay(Labels(), [panoptic_model(APART).found[0].outputs]), file, "--class-names")
    Image.new("RGB", SIZE[::-1], "red").save(data / "panoptic_val/0.png")
    refused(panoptic_model(APART), file, "0.png shows other segments")
    (data / "panoptic_val/0.png").unlink()
    refused(panoptic_model(APART), file, "link their folder")
    (data / "images/3.bmp").unlink()
    refused(semantic_model(), data / "maps", "1 of the 5 label maps have no image")
