import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from detectron2.config import LazyConfig, get_cfg
from safetensors.torch import load_file
from tabulate import tabulate

import d2trace
from d2trace.errors import InputError
from d2trace.manifest import Labels, Manifest
from d2trace.models import zoo
from d2trace.models.config.labels import HeadSizes
from d2trace.models.info import InputRule
from d2trace.models.runs.files import checkpoint_in, config_in
from d2trace.models.runs.names import recorded_labels
from d2trace.publish import sha256
from d2trace.verify.samples import read_samples
from tests.configs import describe
from tests.paths import DATA, ROOT

CATEGORIES = [{"id": 9, "name": "a very long class name"}, {"id": 2, "name": "b"}]
CATEGORIES += [{"id": 5, "name": "Größe"}]
NAMES, IDS = ["b", "Größe", "a very long class name"], [2, 5, 9]
START = "Rank of current process: 0\nFull config saved to out/config.yaml\n"
TRAINS = "Starting training from iteration 0\n"
SAVES = "Saving checkpoint to out/model_final.pth\n"


def folder_with(folder, names, last=None, log=None):
    for name in names.split():
        (folder / name).write_text("MODEL:\n  DEVICE: cpu\n")
    for name, text in (("last_checkpoint", last), ("log.txt", log)):
        if text is not None:
            (folder / name).write_text(text, "utf-8")
    return folder


def coco_file(path, categories=CATEGORIES):
    path.write_text(json.dumps({"images": [{}, {}], "categories": categories}), "utf-16")
    return path


def table(title, *names):
    cells = [cell for name in names for cell in (name, 7)] + [None] * 6
    rows = [cells[start : start + 6] for start in range(0, 2 * len(names), 6)]
    return f"{title}: \n\x1b[36m{tabulate(rows, ['category', 'n'] * 3, 'pipe')}\x1b[0m\n"


@pytest.fixture
def run(tmp_path):
    (folder := tmp_path / "my run").mkdir()
    (cfg := get_cfg()).merge_from_file(zoo.PRESETS / "demo.yaml")
    cfg.MODEL.WEIGHTS, cfg.DATASETS.TRAIN = "detectron2://COCO/model_final_f10217.pkl", ("mine",)
    (folder / "config.yaml").write_text(cfg.dump())
    torch.save({"model": load_file(zoo.DEMO_WEIGHTS)}, folder / "model_final.pth")
    loads = f"Loaded 2 images in COCO format from {coco_file(tmp_path / 'train.json')}\n"
    return folder_with(folder, "", "model_final.pth", START + loads + TRAINS + SAVES)


@pytest.mark.parametrize("named", ["", "config.yaml"])
def test_a_run_gives_its_config_its_checkpoint_and_its_names(run, named, caplog):
    info = d2trace.build_model(run / named).d2trace_info
    assert info.source["config"] == str(run / "config.yaml")
    assert info.source["weights_sha256"] == sha256(run / "model_final.pth")
    assert (info.labels.class_names, info.labels.class_ids, info.notes) == (NAMES, IDS, ())
    for words in ("took config.yaml and model_final.pth", "classes are b, Größe", "train.json"):
        assert words in caplog.text


def test_given_names_come_first_and_lost_ones_are_not_made_up(run):
    assert d2trace.build_model(run, class_names="x,y,z").d2trace_info.labels == Labels([*"xyz"])
    (run.parent / "train.json").unlink()
    info = d2trace.build_model(run).d2trace_info
    assert not info.labels.class_names and "--class-names" in info.notes[0]


@pytest.mark.parametrize(
    ("files", "last", "chosen"),
    [
        ("model_final.pth model_0000999.pth", "model_final.pth", "model_final.pth"),
        ("model_final.pth model_best.pth", "model_best.pth", "model_final.pth"),
        ("model_0000499.pth model_0000999.pth", "\ufeffC:\\run\\model_0000499.pth\r\n", "0000499"),
        ("model_0000499.pth model_0000999.pth", None, "model_0000999.pth"),
        ("mine.pth ._mine.pth config.yaml.pkl", None, "mine.pth"),
    ],
)
def test_the_final_or_last_checkpoint_is_taken(files, last, chosen, tmp_path):
    assert chosen in checkpoint_in(folder_with(tmp_path, files, last), "").name


@pytest.mark.parametrize(
    ("files", "last", "named", "log", "cause"),
    [
        ("", None, "", None, "no checkpoint"),
        ("a.pth b.pth", None, "", None, "does not say which"),
        ("model_final.pth model_0009999.pth", "model_0009999.pth", "", None, "training went on"),
        ("model_0000499.pth", "model_0000999.pth", "", None, "it is missing"),
        ("model_final.pth model_best.pth", None, "model_best.pth", None, "names model_best"),
        (
            "model_final.pth",
            None,
            "",
            (START + TRAINS + SAVES + START + TRAINS),
            "another training",
        ),
    ],
)
def test_a_checkpoint_is_not_guessed(files, last, named, log, cause, tmp_path):
    with pytest.raises(InputError, match=f"{cause}.*\n.*--weights"):
        checkpoint_in(folder_with(tmp_path, files, last, log), named)


def test_a_config_is_not_guessed(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="holds no config"):
        config_in(tmp_path)
    (run := tmp_path / "demo").mkdir()
    (run / "wandb.yaml").write_text("project: cells\n")
    assert config_in(folder_with(run, "config.yaml train.py")).name == "config.yaml"
    with pytest.raises(InputError, match="runs do: demo"):
        config_in(tmp_path)
    with pytest.raises(InputError, match="several configs: config.yaml, other.yml\n.*--config"):
        config_in(folder_with(run, "other.yml"))
    assert config_in(folder_with(run, "", log=START)).name == "config.yaml"

    monkeypatch.chdir(tmp_path)
    assert zoo.locate("demo")[1] == "demo"  # detectron2's checkout has such a folder
    folder_with(run, "model_final.pth")
    with pytest.raises(InputError, match="Write ./demo"):
        zoo.locate("demo")
    assert zoo.locate("./demo") == (run / "config.yaml", None)


def test_code_in_a_folder_runs_only_on_trust(tmp_path):
    stock = str(zoo.zoo_folder() / "COCO-Detection/retinanet_R_50_FPN_1x.py")
    (tmp_path / "mine.py").write_text(
        f"from detectron2.config import LazyConfig\nwhole = LazyConfig.load({stock!r})\n"
        "model, dataloader = whole.model, whole.dataloader\n"
    )
    for config in ("mine.py", "config.yaml"):
        with pytest.raises(InputError, match="--trust-code"):
            describe(tmp_path)
        info = describe(tmp_path, trust_code=True)
        assert info.source["config"].endswith(config) and info.rule.min_size == 800
        LazyConfig.save(LazyConfig.load(stock), str(tmp_path / "config.yaml"))


def test_names_come_from_the_records_that_agree(run):
    def recorded(log=None):
        folder_with(run, "", log=log and START + log + TRAINS + SAVES)
        found = recorded_labels(run / "model_final.pth", "digest", HeadSizes(3))
        return found and found[0].class_names

    trained, tested = "Distribution of instances among all 3 categories", "Per-category bbox AP"
    assert recorded() == NAMES
    os.utime(run / "log.txt", (0, 0))
    assert recorded() is None  # the COCO file has changed since
    loads = f"Loaded 2 images in COCO format from {run.parent / 'train.json'}\n"
    assert recorded(loads.replace("2 images", "3 images")) is None
    assert recorded(loads + table(trained, "x", "y", "z", "total")) == ["x", "y", "z"]
    cut = table(trained, "b", "Größe", "a very long..", "total")
    assert recorded(cut) is None
    assert recorded(cut + loads) == recorded(cut + table(tested, *NAMES)) == NAMES
    assert recorded(cut + table(tested, *NAMES[::-1])) is None

    manifest = Manifest.read(DATA / "v1/onnx")
    (exported := run / "export/model_final").mkdir(parents=True)
    for digest, names in [("another", None), ("digest", manifest.labels.class_names)]:
        manifest.source["weights_sha256"] = digest
        manifest.write(exported)
        assert recorded() == names


def test_class_names_are_read_from_a_coco_file(tmp_path):
    labels = describe("demo", class_names=coco_file(tmp_path / "a.json")).labels
    assert (labels.class_names, labels.class_ids) == (NAMES, IDS)
    with pytest.raises(InputError, match="gives 2 names, and the model has 3"):
        describe("demo", class_names=coco_file(tmp_path / "a.json", CATEGORIES[:2]))
    both = [{"id": n, "name": name, "isthing": n % 2} for n, name in enumerate("abcd")]
    words = "MODEL.ROI_HEADS.NUM_CLASSES 2 MODEL.SEM_SEG_HEAD.NUM_CLASSES 3"
    labels = describe("panoptic_fpn_r50", words, class_names=coco_file(tmp_path / "p.json", both))
    assert labels.labels == Labels(["b", "d"], [1, 3], ["things", "a", "c"])


def test_a_folder_of_samples_stands_for_up_to_20_images(tmp_path, caplog):
    with pytest.raises(InputError, match="no images in"):
        read_samples([tmp_path], InputRule())
    for number in range(40):
        shutil.copy(zoo.DEMO_IMAGE, tmp_path / f"{number:02}.png")
    assert list(read_samples([tmp_path], InputRule())) == [f"{n:02}.png" for n in range(0, 40, 2)]
    assert "of the 40 images" in caplog.text


@pytest.mark.slow
def test_one_command_takes_a_real_run_to_an_artifact_and_a_report(tmp_path):
    def python(*words):
        subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, check=True)

    data, run, out = (tmp_path / name for name in ("data", "run", "out"))
    python("datasets/shapes.py", data, "--count", "4")
    torch.save({"model": load_file(zoo.DEMO_WEIGHTS)}, tmp_path / "start.pth")
    python(
        *("tools/train_traced.py", "--config-file", "configs/demo.yaml", "--no-export"),
        *("--coco", data / "annotations.json", data / "images", "OUTPUT_DIR", run),
        *("MODEL.WEIGHTS", tmp_path / "start.pth", "MODEL.MASK_ON", "False"),
        *["SOLVER.MAX_ITER", "2", "SOLVER.IMS_PER_BATCH", "2", "INPUT.MIN_SIZE_TRAIN", "(192,)"],
    )
    words = ["--config", run, "--sample-image", data / "images", "--output", out]
    python("-m", "d2trace", "trace", *words, "--report", tmp_path / "report.html")
    manifest = Manifest.read(out)
    assert manifest.labels.class_names == ["circle", "square", "triangle"]
    assert manifest.source["weights_sha256"] == sha256(run / "model_final.pth")
    assert "finds what the original model finds" in (tmp_path / "report.html").read_text()
    shutil.rmtree(os.environ["XDG_STATE_HOME"] + "/d2trace")  # as on another machine
    assert d2trace.verify_artifact(out, run)["detections"] > 3
