"""Checkpoints, configs and labels as projects really save them."""

import errno
import json
import pickle
import subprocess
import sys

import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import LazyConfig, get_cfg
from safetensors.torch import load_file

from d2trace.cli.main import main
from d2trace.errors import InputError
from d2trace.manifest import Manifest
from d2trace.models import zoo
from d2trace.models.build import build_model
from d2trace.publish import staged
from tests.configs import describe, load_config
from tests.paths import ROOT

STATE = load_file(zoo.DEMO_WEIGHTS)
BIAS = "roi_heads.box_predictor.cls_score.bias"
OTHER = {**STATE, BIAS: STATE[BIAS] + 1}


def prefixed(prefix, state=STATE):
    return {prefix + key: value for key, value in state.items()}


def bias_from(weights, **options):
    return build_model("demo", weights, **options).state_dict()[BIAS]


@pytest.mark.parametrize(
    "content",
    [
        {"epoch": 3, "state_dict": prefixed("model.")},
        {"state_dict": {**prefixed("net.detector."), "loss.weight": torch.ones(1)}},
        {"run": {"best": {"net": prefixed("module.")}}, "step": torch.tensor(3)},
        [prefixed("_orig_mod.module."), {"state": {0: {"momentum": torch.ones(2)}}}],
        {"small": {key: value.flatten()[:1] for key, value in STATE.items()}, "large": STATE},
    ],
    ids=["lightning", "beside others", "nested", "a list", "by shape"],
)
def test_the_tensors_are_found_under_any_prefix_or_nesting(content, tmp_path):
    torch.save(content, file := tmp_path / "last.ckpt")
    assert torch.equal(bias_from(file), STATE[BIAS])


def test_of_several_sets_the_user_picks_one(tmp_path):
    torch.save(
        {"model": prefixed("teacher.") | prefixed("student.", OTHER)}, file := tmp_path / "a"
    )
    with pytest.raises(InputError, match="(?s)a::model.teacher.*a::model.student"):
        bias_from(file)
    model = build_model("demo", f"{file}::model.student")
    assert torch.equal(model.state_dict()[BIAS], OTHER[BIAS])
    assert torch.equal(bias_from(model.d2trace_info.source["weights"]), OTHER[BIAS])
    with pytest.raises(InputError, match="It has: model"):
        bias_from(f"{file}::pupil")
    torch.save({"model": STATE, "teacher": OTHER}, file)
    with pytest.raises(InputError, match="(?s)a::model.*a::teacher"):
        bias_from(file)
    assert torch.equal(bias_from(f"{file}::model"), STATE[BIAS])
    torch.save({"state_dict": prefixed("net.") | prefixed("net_ema.", OTHER)}, file)
    assert torch.equal(bias_from(f"{file}::plain"), STATE[BIAS])
    assert torch.equal(bias_from(file, ema=True), OTHER[BIAS])


def test_a_misfit_under_a_prefix_names_the_setting_and_infinity_is_refused(tmp_path):
    torch.save(prefixed("model."), file := tmp_path / "a.pth")
    with pytest.raises(InputError, match="NUM_CLASSES 3"):
        build_model("demo", file, ["MODEL.ROI_HEADS.NUM_CLASSES", 5])
    torch.save({**STATE, BIAS: STATE[BIAS].abs() * torch.inf}, file)
    with pytest.raises(InputError, match="holds infinity"):
        bias_from(file)


@pytest.fixture
def config(tmp_path):
    def write(text):
        (file := tmp_path / "config.yaml").write_text(f"_BASE_: {zoo.PRESETS}/demo.yaml\n{text}")
        return file

    return write


@pytest.mark.parametrize(
    "text",
    [
        "INPUT: {MIN_SIZE_TRAIN: 640, CROP: {SIZE: 0.9}, MIN_SIZE_TEST: 192.0}",
        "SOLVER: {STEPS: 100, MAX_ITER: 1.5, AMP: true, BASE_LR: {a: 1}}",
        "OUTPUT_DIR: !!python/object/apply:pathlib.PosixPath [out]\nSEED: null",
        "DATASETS: {TRAIN: mine, TEST: mine}\nTEST: {EVAL_PERIOD: never}",
        "MODEL: {DEVICE: 0, MASK_ON: 1, RPN: {LOSS_WEIGHT: [1], POST_NMS_TOPK_TRAIN: all}}",
    ],
)
def test_a_key_that_inference_never_reads_cannot_block_a_build(config, text):
    model = build_model(config(text), zoo.DEMO_WEIGHTS)
    assert model.d2trace_info.rule == describe("demo").rule and model.roi_heads.mask_on


def test_an_unknown_key_has_a_way_on(config):
    file = config("PAGE_OVERLAP_LIMIT: 0.01\nMINE: {SIZE: 2}")
    with pytest.raises(InputError, match="delete it, or keep it by adding: ALLOW_NEW_KEYS True"):
        describe(file)
    loaded = load_config(file, ["ALLOW_NEW_KEYS", "True"])
    assert loaded.settings.cfg.MINE.SIZE == 2 and "PAGE_OVERLAP_LIMIT" in loaded.info.notes[0]


def test_pickled_configs_build_when_trusted(tmp_path):
    (cfg := get_cfg()).merge_from_file(zoo.PRESETS / "demo.yaml")
    cfg.MINE = 1
    (file := tmp_path / "settings.pickle").write_bytes(pickle.dumps(cfg))
    with pytest.raises(InputError, match="--trust-code"):
        describe(file)
    assert describe(file, trust_code=True).rule == describe("demo").rule
    lazy = model_zoo.get_config("new_baselines/mask_rcnn_R_50_FPN_50ep_LSJ.py")
    LazyConfig.save(lazy, str(file := tmp_path / "config.yaml"))
    assert describe(file, trust_code=True).rule.min_size == 800
    file.with_name("config.yaml.pkl").unlink()
    with pytest.raises(InputError, match=r"\.py config"):
        describe(file, trust_code=True)


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A: &a {B: *a}", "refers to itself"),
        ("A: " + "[" * 900 + "]" * 900, "nested"),
        (ALIASES, "aliases"),
    ],
    ids=["itself", "deep", "aliases"],
)
def test_yaml_without_end_is_refused(config, text, message):
    with pytest.raises(InputError, match=message):
        describe(config(text))


def test_numbers_as_names_give_a_manifest_that_opens(config, tmp_path):
    labels = {"class_names": [1, 2.5, "c"], "class_ids": ["4", 5, 6.0], "skeleton": None}
    (tmp_path / "config.labels.json").write_text(json.dumps(labels))
    Manifest("onnx", [], [], describe(config("")).labels).write(tmp_path)
    read = Manifest.read(tmp_path).labels
    assert (read.class_names, read.class_ids) == (["1", "2.5", "c"], [4, 5, 6])


def test_a_full_disk_is_named(tmp_path):
    with pytest.raises(InputError, match=f"{tmp_path}/out: No space"), staged(tmp_path / "out"):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_what_was_not_foreseen_is_still_no_traceback(monkeypatch, capsys):
    monkeypatch.setattr("d2trace.runtime.bulk.run.predict", lambda *_, **__: {}["gone"])
    assert main(["predict", "a", "b"]) == 1
    assert "--traceback" in (printed := capsys.readouterr().err) and "Traceback" not in printed


WITHOUT = """import sys; sys.modules[sys.argv[1]] = None
from d2trace.cli.main import main
for line in sys.argv[2:]:
    print("status", main(line.split()), file=sys.stderr)"""


@pytest.mark.parametrize("missing", ["torch", "detectron2"])
def test_each_command_says_what_is_missing(missing):
    onnx = "tests/data/v1/onnx"
    lines = [f"{name} --config demo" for name in ("trace", "inspect", "tune --images .")]
    lines += [
        f"verify {onnx}",
        f"bench {onnx}",
        f"eval {onnx} --annotations a --images . --config demo",
    ]
    command = [sys.executable, "-c", WITHOUT, missing, *lines]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
    assert printed.count(f"{missing} is not installed") == printed.count("status 2") == len(lines)
    assert "--recorded" in printed and "--no-eager" in printed
