import argparse
import json
import sys

import pytest
import yaml
from detectron2 import model_zoo
from detectron2.config import LazyConfig, get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from hypothesis import given, settings
from hypothesis import strategies as st

import d2trace
from d2trace.cli.model_options import add_model_arguments, model_keywords
from d2trace.errors import InputError
from d2trace.manifest import Labels
from d2trace.models import zoo
from d2trace.models.build import build_model
from d2trace.models.config import arithmetic
from d2trace.models.config.labels import HeadSizes, labels_of_data_set, with_class_names
from d2trace.models.info import InputRule
from tests.configs import describe, load_config

DEMO = (zoo.PRESETS / "demo.yaml").read_text()
LAZY = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py"
RESIZE = "dataloader.test.mapper.augmentations.0"


def model_from_arguments(args):
    return d2trace.build_model(args.config, **model_keywords(args))


def cfg_of(config, *overrides, **options):
    return load_config(config, overrides, **options).settings.cfg


@pytest.fixture
def write(tmp_path):
    def write(content, name="config.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def test_every_zoo_yaml_reads_as_detectron2_reads_it():
    for name in zoo.detection_configs():
        if name.endswith(".yaml"):
            stock = get_cfg()
            stock.merge_from_file(model_zoo.get_config_file(name))
            assert cfg_of(name) == stock, name


@pytest.mark.parametrize(
    "content",
    [
        DEMO.replace("\n", "\r\n"),
        DEMO.encode("utf-8-sig"),
        DEMO.encode("utf-16"),
        f"{DEMO}TEST:\n  # DETECTIONS_PER_IMAGE: 5\n",
        f"{DEMO}SOLVER:\n  FROM_ANOTHER_VERSION: 3\n",
        DEMO.replace("FC_DIM: 64", "FC_DIM: 64\n    USE_SIGMOID_CE: false"),
        cfg_of("demo").dump(),
        yaml.dump(cfg_of("demo")),
    ],
    ids=["crlf", "bom", "utf16", "empty", "solver", "neutral", "dump", "yaml.dump"],
)
def test_ordinary_files_read_as_the_clean_one(write, content):
    assert json.dumps(cfg_of(write(content))) == json.dumps(cfg_of("demo"))


@pytest.mark.parametrize(
    "content, message",
    [
        (f"# modèle\n{DEMO}".encode("cp1252"), "Save it as UTF-8"),
        ("MODEL: {CONV_BODY: FPN.add_fpn_ResNet50_conv5_body}\nNUM_GPUS: 1", "Detectron 1"),
    ],
    ids=["cp1252", "detectron 1"],
)
def test_a_file_of_another_kind_is_named_as_such(write, content, message):
    with pytest.raises(InputError, match=message):
        cfg_of(write(content))


def test_a_key_that_changes_inference_is_honoured_or_refused(write):
    file = write(DEMO.replace("FC_DIM: 64", "FC_DIM: 64\n    USE_SIGMOID_CE: true"))
    if "USE_SIGMOID_CE" in get_cfg().MODEL.ROI_BOX_HEAD:
        assert build_model(file, zoo.DEMO_WEIGHTS).roi_heads.box_predictor.use_sigmoid_ce
    else:
        with pytest.raises(InputError, match="USE_SIGMOID_CE is True, which changes"):
            describe(file)


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "no settings"),
        ("MODEL:\n\tMASK_ON: true", "line 2"),
        (b"PK\x03\x04\x00\x00", "--weights"),
        ("_BASE_: config.yaml", "circle: config.yaml -> config.yaml"),
        ("_BASE_: ../Base-RCNN-FPN.yaml", "does not exist\n.*zoo://Base-RCNN-FPN.yaml"),
        ("MODEL: {MINE: {SIZE: 1}}", "(?s)MODEL.MINE.SIZE.*--import"),
        ("MODEL: {POINT_HEAD: {NUM_FC: 1}}", "--import detectron2.projects.point_rend"),
        ("MODEL: {MASK_ON: 3}", "MODEL.MASK_ON must be of type bool"),
        ("INPUT: {FORMAT: YUV-BT.601}", "only BGR and RGB"),
        ("model: {_target_: builtins.print}", "--trust-code"),
    ],
)
def test_broken_files_name_the_cause(write, content, message):
    with pytest.raises(InputError, match=message):
        describe(write(content))


@pytest.mark.parametrize(
    "tag", ["apply:os.mkdir ['{}']", 'apply:eval [\'__import__("os").mkdir("{}")\']']
)
def test_yaml_runs_code_only_when_trusted(write, tmp_path, tag):
    value = f"!!python/object/{tag.format(tmp_path / 'ran')}"
    for key in ("MODEL:\n  WEIGHTS", "MODEL:\n  UNKNOWN"):
        with pytest.raises(InputError, match="line 2.*\n.*--trust-code"):
            describe(write(f"{key}: {value}"))
    describe(file := write(f"SOLVER:\n  X: {value}"))  # inference never reads it
    assert not (tmp_path / "ran").exists()
    describe(file, trust_code=True)
    assert (tmp_path / "ran").exists()


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(-999, 999), max_size=4), st.integers(1, 9))
def test_arithmetic_equals_python(sizes, steps):
    text = f"[[x, x * 2**(1.0/{steps}), -x // 2 + 1] for x in {sizes}]"
    assert arithmetic.evaluate(text) == eval(text)
    text = f"[max(1, int(x * 1.5)) for x in list(range(-3, 20, {steps}))]"
    assert arithmetic.evaluate(text) == eval(text)


@pytest.mark.parametrize("text", ["range(10**12)", "[range(999) for x in range(999)]", "open(1)"])
def test_arithmetic_is_quick_and_calls_nothing_else(text):
    with pytest.raises(ValueError, match="plain arithmetic"):
        arithmetic.evaluate(text)


def test_overrides_in_both_spellings():
    cfg = cfg_of(
        "demo", "MODEL.MASK_ON", "false", "MODEL.RPN.NMS_THRESH=1", "DATASETS.TEST", "['a']"
    )
    assert (cfg.MODEL.MASK_ON, cfg.MODEL.RPN.NMS_THRESH, cfg.DATASETS.TEST) == (False, 1.0, ("a",))


@pytest.mark.parametrize(
    "config, overrides, message",
    [
        ("demo", ["MODEL.ROI_HEAD.NUM_CLASSES", "1"], "Did you mean MODEL.ROI_HEADS.NUM_CLASSES"),
        ("demo", ["MODEL.MASK_ON"], "has no value"),
        ("demo", ["MODEL.RPN", "1"], "is a section"),
        (LAZY, ["model.roi_heads.num_clases=1"], "Did you mean model.roi_heads.num_classes"),
        (LAZY, ["modle.roi_heads.num_classes=1"], "Did you mean model"),
        (LAZY, ["MODEL.MASK_ON", "False"], "key=value"),
        (LAZY, [f"{RESIZE}.interp=0"], "cannot be put in a graph"),
    ],
)
def test_bad_overrides(config, overrides, message):
    with pytest.raises(InputError, match=message):
        describe(config, overrides)


def test_python_configs_take_their_rule_from_the_test_loader():
    cfg = LazyConfig.load(model_zoo.get_config_file(LAZY))
    overrides = [
        f"{RESIZE}.short_edge_length=96",
        "dataloader.train.mapper.image_format=RGB",
        "model.roi_heads.box_predictor.test_topk_per_image=5",  # valid, though not in the file
    ]
    assert describe(cfg, overrides).rule == InputRule("RGB", 96, 1333, dtype="uint8")
    assert describe(cfg).rule == InputRule("BGR", 800, 1333, dtype="uint8")


def test_labels_of_built_in_data_sets():
    panoptic = describe("panoptic_fpn_r50").labels
    assert (panoptic.class_names[-1], panoptic.class_ids[-1]) == ("toothbrush", 90)
    assert len(panoptic.semantic_names) == 54
    person = describe("keypoint_rcnn_r50").labels
    assert {person.keypoint_names[i] for i in person.skeleton[0]} == {"left_ear", "left_eye"}
    lvis = describe("LVISv1-InstanceSegmentation/mask_rcnn_R_50_FPN_1x").labels
    assert len(lvis.class_names) == lvis.class_ids[-1] == 1203
    assert describe("COCO-Detection/fast_rcnn_R_50_FPN_1x").proposal_limit == 1000


def test_labels_of_a_model_that_numbers_things_and_stuff_together():
    sizes = HeadSizes(133, 133, guessed=True)
    labels = labels_of_data_set("coco_2017_val_panoptic", sizes)
    assert labels.class_names == labels.semantic_names and labels.label_divisor == 1000
    assert (labels.class_names[79], labels.class_ids[79]) == ("toothbrush", 90)
    assert with_class_names(labels, Labels(["a"] * 133), sizes).semantic_names == ["a"] * 133


def test_labels_that_do_not_fit_are_left_out():
    for config in ("mask_rcnn_r50", "demo"):
        assert describe(config, ["MODEL.ROI_HEADS.NUM_CLASSES", "2"]).labels.class_names == []


def test_labels_of_a_registered_coco_file(write):
    categories = [{"id": 9, "name": "b"}, {"id": 4, "name": "a"}]
    register_coco_instances("mine", {}, write(json.dumps({"categories": categories}), "a.json"), "")
    try:
        info = describe(
            "mask_rcnn_r50", ["MODEL.ROI_HEADS.NUM_CLASSES=2", "DATASETS.TEST=['mine']"]
        )
    finally:
        DatasetCatalog.remove("mine")
        MetadataCatalog.remove("mine")
    assert (info.labels.class_names, info.labels.class_ids) == (["a", "b"], [4, 9])


PROJECT = """
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN

@META_ARCH_REGISTRY.register()
class ImportedRCNN(GeneralizedRCNN):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.level = cfg.MODEL.LEVEL

def add_level_config(cfg):
    cfg.MODEL.LEVEL = 1
"""


def test_import_registers_classes_and_keys(write, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    project = write(PROJECT, "imported_project.py")
    config = write(DEMO.replace("GeneralizedRCNN", "ImportedRCNN\n  LEVEL: 2"))
    parser = argparse.ArgumentParser()
    add_model_arguments(parser)
    words = ["--config-file", str(config), "--weights", str(zoo.DEMO_WEIGHTS)]
    with pytest.raises(InputError, match="--import"):
        model_from_arguments(parser.parse_args(words))
    words += ["--import", str(project)]
    assert model_from_arguments(parser.parse_args(words)).level == 2
    model = model_from_arguments(parser.parse_intermixed_args(["MODEL.LEVEL", "3", *words]))
    assert model.level == 3
    assert model.d2trace_info.source["imports"] == [str(project)]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("broken_project.py", "\n1 / 0", r"ZeroDivisionError.*broken_project.py:2"),
        ("needy_project.py", "import absent_library", "Install absent_library"),
        ("json.py", "", "already belongs to"),
    ],
)
def test_bad_imports(write, monkeypatch, name, content, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(InputError, match=message):
        describe("demo", imports=[write(content, name)])


def test_projects_shipped_with_detectron2():
    cfg = cfg_of("demo", imports=["detectron2.projects.deeplab"])
    assert cfg.MODEL.SEM_SEG_HEAD.ASPP_CHANNELS == 256
