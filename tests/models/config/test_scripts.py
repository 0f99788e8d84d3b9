"""A Python config is read without training or writing, and its own test-time resize is kept."""

import sys
import textwrap
from pathlib import Path

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import transforms as T
from detectron2.engine import DefaultPredictor

import d2trace
from d2trace.errors import InputError
from d2trace.models import zoo
from d2trace.models.build import build_model
from d2trace.models.handed_over import resolve
from d2trace.models.info import InputRule
from d2trace.settings import ModelOptions
from tests.configs import describe, load_config

START = f"""
import os, shutil, torch
from detectron2.config import get_cfg
from detectron2.data import DatasetMapper, build_detection_test_loader, transforms as T
from detectron2.engine import DefaultPredictor, DefaultTrainer, default_setup
cfg = get_cfg()
cfg.merge_from_file({str(zoo.PRESETS / "demo.yaml")!r})
"""
RUN, WEIGHTS = "if __name__ == '__main__':\n  main()", repr(str(zoo.DEMO_WEIGHTS))
TRAINER = """
class Trainer(DefaultTrainer):
    @classmethod
    def build_test_loader(cls, cfg, name):
        mapper = DatasetMapper(cfg, is_train=False, {})
        return build_detection_test_loader(cfg, name, mapper=mapper)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a script into a folder with a checkpoint, all of which must stay as it is."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "output").mkdir()
    (tmp_path / "output/model_final.pth").write_text("a week of training")

    def write(code, start=START):
        (tmp_path / "train.py").write_text(start + textwrap.dedent(code))
        return tmp_path / "train.py"

    yield write
    left = sorted(path.name for path in tmp_path.rglob("*"))
    assert left == ["model_final.pth", "output", "train.py"]
    assert (tmp_path / "output/model_final.pth").read_text() == "a week of training"


def test_a_script_that_changes_folder_does_not_move_the_users_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "run").mkdir()
    state = build_model("demo").state_dict()
    torch.save(state, "final.pth")
    torch.save({key: value * 0 for key, value in state.items()}, "run/final.pth")
    (tmp_path / "cfg.py").write_text(START + "os.chdir('run'); cfg.MODEL.WEIGHTS = 'final.pth'")
    for options, wanted in [
        ({"weights": "final.pth"}, "final.pth"),
        ({"overrides": ["MODEL.WEIGHTS", "final.pth"]}, "final.pth"),
        ({}, "run/final.pth"),
    ]:
        source = build_model("cfg.py", **options).d2trace_info.source
        assert (source["weights"], Path.cwd()) == (str(tmp_path / wanted), tmp_path)


def test_a_notebook_gives_its_last_config_and_does_nothing_else(script):
    code = """
        os.makedirs("logs", exist_ok=True)
        shutil.rmtree(cfg.OUTPUT_DIR)
        os.system("echo > run.txt")
        default_setup(cfg, None)
        with open("output/config.yaml", "w") as file:
            file.write(cfg.dump())
        trainer = DefaultTrainer(cfg)
        trainer.register_hooks([])
        trainer.train()
        torch.save({}, "output/model_final.pth")
        import sqlite3, concurrent.futures, safetensors.torch
        sqlite3.connect("runs.db").execute("create table runs (name)")
        concurrent.futures.ThreadPoolExecutor().submit(os.mkdir, "crops").result()
        safetensors.torch.save_file({}, "output/model_final.pth")
        cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.7
    """
    assert load_config(script(code)).settings.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST == 0.7


@pytest.mark.parametrize(
    "code, message",
    [
        ("def main():\n  os.mkdir('a')\n  cfg.SEED = 1\nmain()", r"train.py:9 would change a"),
        ("t = DefaultTrainer(cfg)\ncfg.INPUT.MIN_SIZE_TEST = t.size", "would start training"),
        (
            "for n in (1, 2):\n  cfg.SEED = n\n  torch.ones(1, requires_grad=True).backward()",
            "trai",
        ),
        ("if __name__ == '__main__':\n  cfg.INPUT.MIN_SIZE_TEST = 96", "sets INPUT.MIN_SIZE_TEST"),
        (f"def main():\n  cfg.merge_from_list(['TEST.AUG.ENABLED', 1])\n{RUN}", "sets TEST.AUG"),
        (f"def main():\n  cfg.merge_from_file('more.yaml')\n{RUN}", "adds settings only when"),
        ("open('train.py', 'a')\ncfg.SEED = len(open('train.py').read())", "after changing it"),
        ("class P(DefaultPredictor):\n  def __call__(self, image): ...", "its own way"),
        ("def test(p):\n  p.model.roi_heads.mask_on = False", "changes mask_on in a model"),
        (
            f"cfg.OUTPUT_DIR, cfg.MODEL.WEIGHTS = 'b', {WEIGHTS}\nDefaultTrainer(cfg).train()",
            "starts",
        ),
        ("def test():\n  build_detection_test_loader(cfg, 'a', mapper=print)", "its own way"),
        (TRAINER.format("augmentations=[T.Resize(64, interp=0)]"), "build_test_loader .* more"),
        ("cfg.MODEL.WEIGHTS = 'start.pkl'", "model_final.pth lies in its output folder"),
    ],
)
def test_what_cannot_be_left_out_or_followed_is_refused(script, code, message):
    with pytest.raises(InputError, match=message):
        build_model(script(code))


@pytest.mark.parametrize(
    "code, deed",
    [("DefaultTrainer(cfg).train()", "start training"), ("os.system('echo > a')", "run another")],
)
def test_an_import_does_not_train_either(script, code, deed):
    with pytest.raises(InputError, match=f"train.py:8 would {deed}"):
        describe("demo", imports=[script(code)])


def test_a_script_is_read_again_once_its_yaml_file_has_changed(script, tmp_path_factory):
    more = tmp_path_factory.mktemp("settings") / "more.yaml"
    file = script(f"cfg.merge_from_file({str(more)!r})")
    for size in (64, 128):
        more.write_text(f"INPUT: {{MIN_SIZE_TEST: {size}}}")
        assert describe(file).rule.min_size == size


def test_the_trainer_builds_the_model_and_its_classes_are_saved_whole(script, tmp_path_factory):
    code = """
        class Gain(torch.nn.Identity):
            value = 7
        class Trainer(DefaultTrainer):
            @staticmethod
            def build_model(cfg):
                (model := DefaultTrainer.build_model(cfg)).gain = Gain()
                return model
    """
    model = build_model(script(code), zoo.DEMO_WEIGHTS)
    d2trace.save_model(model, file := tmp_path_factory.mktemp("saved") / "model.pt")
    del sys.modules[type(model.gain).__module__]
    assert build_model("demo", file, trust_code=True).gain.value == 7


@pytest.mark.parametrize(
    "code, rule",
    [
        (
            TRAINER.format("augmentations=[T.Resize((64, 80))]"),
            InputRule(fixed_size=(64, 80), dtype="uint8"),
        ),
        (
            TRAINER.format(
                "augmentations=[T.ResizeShortestEdge(64, 90, 'choice')], image_format='RGB'"
            ),
            InputRule("RGB", 64, 90, dtype="uint8"),
        ),
        ("p = DefaultPredictor(cfg)\np.aug = T.Resize(64)", InputRule(fixed_size=(64, 64))),
    ],
    ids=["fixed", "shortest edge", "predictor"],
)
def test_the_scripts_own_resize_is_the_rule(script, code, rule):
    assert describe(script(code)).rule == rule


def test_a_scripts_own_augmentation_is_refused_until_it_is_turned_off(script):
    method = "class T:\n  def test_with_TTA(cfg, m): return GeneralizedRCNNWithTTA(cfg, m)\n"
    assert not describe(
        script(method + "if cfg.TEST.AUG.ENABLED: T.test_with_TTA(cfg, 0)")
    ).augments
    for call in ("T.test_with_TTA", "GeneralizedRCNNWithTTA"):
        file = script(f"{method}def main(m): {call}(cfg, m)")
        with pytest.raises(InputError, match="train.py:10 runs test-time augmentation"):
            describe(file)
        assert not describe(file, ["TEST.AUG.ENABLED", False]).augments


def test_a_lazy_config_may_use_a_yacs_one(script):
    code = """
        from detectron2.model_zoo import get_config
        dataloader = get_config("common/data/coco.py").dataloader
        model = get_config("common/models/mask_rcnn_fpn.py").model
        model.roi_heads.num_classes = cfg.MODEL.ROI_HEADS.NUM_CLASSES
    """
    assert load_config(script(code)).settings.cfg.model.roi_heads.num_classes == 3


def test_a_predictor_brings_its_resize_and_makes_one_pass():
    (cfg := get_cfg()).merge_from_file(zoo.PRESETS / "demo.yaml")
    cfg.TEST.AUG.ENABLED = True
    predictor = DefaultPredictor(cfg)
    predictor.aug = T.Resize((64, 96))
    assert resolve(predictor, None, ModelOptions())[1].rule == InputRule(fixed_size=(64, 96))


def test_save_model_replaces_only_its_own_file(tmp_path):
    for _ in range(2):
        d2trace.save_model(torch.nn.Linear(2, 2), file := tmp_path / "model.pth")
    torch.save({"trained": 1}, file)
    with pytest.raises(InputError, match="did not write it"):
        d2trace.save_model(torch.nn.Linear(2, 2), file)
    assert torch.load(file) == {"trained": 1}
