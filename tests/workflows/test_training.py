"""tools/train_traced.py and the export hook."""

import json
import logging
import multiprocessing
import os
import random
import runpy
import signal
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog
from detectron2.engine import TrainerBase, hooks
from detectron2.modeling import build_model
from detectron2.utils import comm
from detectron2.utils.events import JSONWriter
from torch import nn

import d2trace
from d2trace.origins import recalled
from tests.paths import ROOT

CONFIG = ROOT / "configs" / "demo.yaml"
PICTURE = ROOT / "d2trace" / "demo" / "shapes.png"
SETTINGS = {
    "SEED": 1,
    "SOLVER.MAX_ITER": 20,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.BASE_LR": 0.002,
    "SOLVER.STEPS": (),
    "DATALOADER.NUM_WORKERS": 0,
    "INPUT.MIN_SIZE_TRAIN": (64, 96),
    "INPUT.MASK_FORMAT": "bitmask",
}
# Runs the script as it is, with every step's losses written down rather than every twentieth's.
DRIVER = """
import sys
sys.path.insert(0, {tools!r})
import train_traced
from detectron2.engine import DefaultTrainer, hooks
from detectron2.utils.events import JSONWriter

init = hooks.PeriodicWriter.__init__
hooks.PeriodicWriter.__init__ = lambda self, writers, period: init(self, writers, 1)
DefaultTrainer.build_writers = lambda self: [JSONWriter(self.cfg.OUTPUT_DIR + "/losses.json", 1)]
if __name__ == "__main__":
    train_traced.main()
"""


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    make = runpy.run_path(str(ROOT / "datasets" / "shapes.py"))["write_coco"]
    return [make(folder, 6), folder / "images"]


def train(folder, shapes, processes, *flags, last=()):
    folder.mkdir(exist_ok=True)
    (folder / "driver.py").write_text(DRIVER.format(tools=str(ROOT / "tools")))
    command = [sys.executable, folder / "driver.py", "--config-file", CONFIG, "--coco", *shapes]
    command += ["--num-gpus", processes, "--dist-url", (folder / "store").as_uri(), *flags]
    command += [word for pair in {**SETTINGS, "OUTPUT_DIR": folder}.items() for word in pair]
    command += last
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    env["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = map(json.loads, (folder / "losses.json").read_text().splitlines())
    return [row["total_loss"] for row in rows if "total_loss" in row]


def demo_config():
    cfg = get_cfg()
    cfg.merge_from_file(str(CONFIG))
    return cfg


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_twenty_steps_give_eager_losses(processes, shapes, tmp_path):
    eager = train(tmp_path / "eager", shapes, processes, "--eager", "--no-export")
    traced = train(tmp_path / "traced", shapes, processes, "--no-export")
    assert len(set(eager)) == 20 and np.isfinite(eager).all()
    assert traced == eager

    stock = build_model(demo_config())
    saved = {
        name: torch.load(tmp_path / name / "model_final.pth", weights_only=False)["model"]
        for name in ("eager", "traced")
    }
    assert list(saved["traced"]) == list(stock.state_dict())
    DetectionCheckpointer(stock).load(str(tmp_path / "traced" / "model_final.pth"))
    torch.testing.assert_close(stock.state_dict(), saved["eager"], rtol=0, atol=0)


@pytest.mark.slow
def test_two_optimized_processes_train_alike_and_stock_detectron2_resumes(shapes, tmp_path):
    eager = train(tmp_path / "eager", shapes, 2, "--eager", "--no-export")
    faster = train(run := tmp_path / "run", shapes, 2, "--optimize")
    assert len(faster) == 20 and faster != eager
    # The others depend on which proposals are sampled, which rounding decides in a new model.
    first = [
        json.loads((tmp_path / name / "losses.json").read_text().split("\n")[0])
        for name in ("run", "eager")
    ]
    for name in ("loss_rpn_cls", "loss_rpn_loc"):
        assert first[0][name] == pytest.approx(first[1][name], rel=1e-4)
    assert np.mean(faster[-5:]) < 0.7 * faster[0]
    assert d2trace.load(run / "export" / "model_final").manifest.verification["detections"] > 0
    flags = "--eager", "--no-export", "--resume"
    assert len(train(run, shapes, 1, *flags, last=["SOLVER.MAX_ITER", 23])) == 23


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--background"]])
def test_script_exports_from_two_processes_with_the_same_losses(flags, shapes, tmp_path):
    losses = train(tmp_path / "run", shapes, 2, *flags, "SOLVER.CHECKPOINT_PERIOD", 10)
    assert len(losses) == 20 and losses == train(tmp_path / "plain", shapes, 2, "--no-export")
    assert (tmp_path / "run" / "export" / "model_0000009" / "model.pt2").is_file()
    assert d2trace.load(tmp_path / "run" / "export" / "model_final")(PICTURE).boxes.shape[1] == 4


def run_hook(hook, model, steps):
    hook.trainer = SimpleNamespace(model=model, max_iter=steps)
    for hook.trainer.iter in range(steps):
        hook.after_step()
    hook.after_train()


@pytest.mark.parametrize("background", [pytest.param(False, marks=pytest.mark.slow), True])
def test_hook_exports_records_its_checkpoint_and_disturbs_nothing(background, tmp_path):
    model = d2trace.build_model("demo").train()
    swapped = d2trace.swap_parts(model)
    model.backbone.bottom_up.stem.conv1.norm.eval()
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    cfg = demo_config()
    cfg.OUTPUT_DIR = str(tmp_path)
    DetectionCheckpointer(model, cfg.OUTPUT_DIR).save("model_final", iteration=2)

    def state():
        seeds = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return seeds, [m.training for m in model.modules()]

    before = state()
    hook = d2trace.ExportHook(cfg, output=tmp_path, background=background, format="torchscript")
    run_hook(hook, model, 3)
    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(isinstance(model.get_submodule(path), torch.fx.GraphModule) for path in swapped)
    predictor = d2trace.load(tmp_path / "model_final", trust_code=True)
    assert len(predictor(PICTURE).boxes) > 0
    assert d2trace.verify_artifact(tmp_path / "model_final", trust_code=True)["detections"] > 0
    source = recalled(predictor.manifest.source)
    assert source["weights"] == str(tmp_path / "model_final.pth")


@pytest.fixture
def exports(monkeypatch):
    """Folders that the hook asked for. Each export fails, as on a full disk."""
    asked = []

    def export(model, output, *, config):
        asked.append(output.name)
        raise OSError("no space left")

    monkeypatch.setattr(d2trace, "export", export)
    return asked


def test_hook_follows_checkpoints_and_reports_failure_at_the_end(exports):
    cfg = demo_config()
    cfg.SOLVER.CHECKPOINT_PERIOD = 2
    with pytest.raises(OSError, match="no space"):
        run_hook(d2trace.ExportHook(cfg), None, 6)
    assert exports == ["model_0000001", "model_0000003", "model_final"]


def test_hook_exports_the_averages_that_the_config_evaluates(monkeypatch):
    cfg, model, seen = demo_config(), nn.Linear(1, 1, bias=False), []
    cfg.MODEL_EMA = type(cfg)({"ENABLED": True, "USE_EMA_WEIGHTS_FOR_EVAL_ONLY": True})
    monkeypatch.setattr(d2trace, "export", lambda one, *_, **__: seen.append(one.weight.item()))
    (hook := d2trace.ExportHook(cfg)).trainer = SimpleNamespace(model=model)
    with pytest.raises(d2trace.InputError, match="no `ema_state`"):
        hook.before_train()
    model.ema_state = SimpleNamespace(state_dict=lambda: {"weight": torch.tensor([[7.0]])})
    run_hook(d2trace.ExportHook(cfg), model, 1)
    assert seen == [7] and model.weight.item() != 7


def test_hook_is_idle_on_other_processes(exports, monkeypatch):
    monkeypatch.setattr(comm, "is_main_process", lambda: False)
    run_hook(d2trace.ExportHook(demo_config(), period=1), None, 2)
    assert exports == []


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"fromat": "onnx"}, "fromat"),
        ({"format": "onxx"}, "onxx"),
        ({"precision": "int8", "calibrate": "."}, "--format"),
        ({"sample_images": ["missing.png"]}, "missing.png"),
        ({"skip_passes": ["winograt"]}, "winograt"),
        ({"ema": True}, "ema"),
        ({"class_names": ["one"]}, "3"),
    ],
)
def test_hook_refuses_a_bad_option_before_training(options, named):
    with pytest.raises(d2trace.InputError, match=named):
        d2trace.ExportHook(demo_config(), **options)


def run_out_of_memory():
    raise MemoryError


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("background", "failure", "logged"),
    [
        (False, run_out_of_memory, "MemoryError"),
        (True, run_out_of_memory, "MemoryError"),
        (True, be_killed, "ended early (Killed)"),
    ],
)
def test_no_failure_ends_training(background, failure, logged, monkeypatch, caplog, tmp_path):
    def export(model, output, *, config):
        output.mkdir() if output.name == "model_final" else failure()

    monkeypatch.setattr(d2trace, "export", export)
    monkeypatch.setattr(logging.getLogger("detectron2"), "propagate", True)
    hook = d2trace.ExportHook(demo_config(), 1, tmp_path, background=background)
    run_hook(hook, nn.Linear(1, 1), 2)
    assert logged in caplog.text and (tmp_path / "model_final").is_dir()


def test_background_exports_are_of_their_own_step_and_are_not_waited_for(monkeypatch, tmp_path):
    gate = multiprocessing.get_context("fork").Event()

    def export(model, output, *, config):
        assert gate.wait(60)
        output.write_text(str(int(model.bias)))

    monkeypatch.setattr(d2trace, "export", export)
    hook, model = d2trace.ExportHook(demo_config(), 1, tmp_path, background=True), nn.Linear(1, 1)
    hook.trainer = SimpleNamespace(model=model, max_iter=3, _hooks=[hook, "checkpointer"])
    hook.before_train()
    assert hook.trainer._hooks == ["checkpointer", hook]
    for hook.trainer.iter in range(3):
        nn.init.constant_(model.bias, hook.trainer.iter)
        hook.after_step()
    nn.init.constant_(model.bias, 9)
    gate.set()
    hook.after_train()
    written = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert written == {"model_0000000": "0", "model_final": "2"}


class Scored(TrainerBase):
    """Its score is best after the second step, and again after the last."""

    def __init__(self):
        super().__init__()
        self.model = nn.Linear(1, 1)

    def run_step(self):
        nn.init.constant_(self.model.bias, self.iter)
        self.storage.put_scalar("AP", [0, 5, 0, 2, 0, 9][self.iter], smoothing_hint=False)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("failing", ["model_0000002", "model_best"])
def test_hook_exports_the_best_on_test_images_and_records_outcomes(
    background, failing, monkeypatch, request, tmp_path
):
    def export(model, output, *, config, sample_images, **_):
        assert sample_images == [str(PICTURE)]
        if output.name == failing and model.bias != 1:
            raise OSError("no space left")
        output.write_text(str(int(model.bias)))

    records = [{"file_name": "empty.png"}, {"file_name": PICTURE, "annotations": [{}]}]
    DatasetCatalog.register("own_test", lambda: records)
    request.addfinalizer(lambda: DatasetCatalog.remove("own_test"))
    monkeypatch.setattr(d2trace, "export", export)
    cfg, trainer = demo_config(), Scored()
    cfg.DATASETS.TEST = ("own_test",)
    hook = d2trace.ExportHook(cfg, 3, tmp_path, background=background)
    if background:  # So that none is skipped.
        trainer.register_hooks([hooks.CallbackHook(before_step=lambda _: hook._collect(wait=True))])
    trainer.register_hooks(
        [
            hooks.PeriodicWriter([JSONWriter(tmp_path / "metrics.json")]),
            hook,
            hooks.BestCheckpointer(2, DetectionCheckpointer(trainer.model), "AP"),
        ]
    )
    with pytest.raises(Exception, match="no space") if failing == "model_best" else nullcontext():
        trainer.train(0, 6)
    assert (tmp_path / "model_best").read_text() == ("1" if failing == "model_best" else "5")
    rows = map(json.loads, (tmp_path / "metrics.json").read_text().splitlines())
    outcomes = {key: value for row in rows for key, value in row.items() if "export" in key}
    names = "model_0000002", "model_best", "model_final"
    assert outcomes == {f"export/{name}": name != failing for name in names}


def test_a_test_set_that_cannot_be_read_stops_nothing(exports, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("detectron2"), "propagate", True)
    (cfg := demo_config()).DATASETS.TEST = ("never_registered",)
    hook = d2trace.ExportHook(cfg)
    hook.trainer = SimpleNamespace(model=None, _hooks=[hook])
    hook.before_train()
    with pytest.raises(OSError, match="no space"):
        run_hook(hook, None, 1)
    assert "never_registered" in caplog.text
