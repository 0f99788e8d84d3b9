import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import d2trace
from d2trace.cli.main import main
from d2trace.evaluation.truth import Truth
from d2trace.kernels.convolution import convolve
from d2trace.models.shortcuts import Shortcuts, spare_levels
from d2trace.models.zoo import DEMO_IMAGE, DEMO_WEIGHTS
from d2trace.runtime.images.reading import read_image
from d2trace.symbolic.faster import steps as faster_steps
from d2trace.verify.detector.reference import Reference
from d2trace.workflows.processes import in_processes
from d2trace.workflows.tuning import finals, run
from d2trace.workflows.tuning.candidates import CandidateRunner, Run
from d2trace.workflows.tuning.data import Data, unmeasured
from d2trace.workflows.tuning.losses import Yardstick, objection
from d2trace.workflows.tuning.screening import FewerProposals, finds_the_same_sped_up
from d2trace.workflows.tuning.search import descend
from d2trace.workflows.tuning.selection import Selection
from tests.paths import DATA, ROOT


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    subprocess.run(
        [sys.executable, ROOT / "datasets/shapes.py", folder, "--count", "12"], check=True
    )
    return folder


def test_shortcuts_equal_the_settings_of_a_config():
    model = d2trace.build_model("demo")
    assert spare_levels(model) == 2
    Shortcuts(proposals=20, dropped_levels=1).change(model)
    words = """MODEL.RPN.PRE_NMS_TOPK_TEST 20 MODEL.RPN.POST_NMS_TOPK_TEST 20
    MODEL.RPN.IN_FEATURES ['p3','p4','p5','p6'] MODEL.ROI_HEADS.IN_FEATURES ['p3','p4','p5']
    MODEL.ANCHOR_GENERATOR.SIZES [[32],[64],[128],[256]]"""
    configured, image = d2trace.build_model("demo", overrides=words), read_image(DEMO_IMAGE)
    ours, theirs = (Reference(one)(image) for one in (model, configured))
    assert len(ours) > 2 and ours.scores.tolist() == theirs.scores.tolist()
    np.testing.assert_array_equal(ours.masks, theirs.masks)


def test_the_quick_search_finds_what_eager_does_with_each_number_of_proposals():
    image, counts = read_image(DEMO_IMAGE), [8, 3]
    model = d2trace.build_model("demo")
    assert finds_the_same_sped_up(Reference(model), image)
    calls, stock = [], model.backbone.forward
    model.backbone.forward = lambda x: calls.append(1) or stock(x)
    quick = FewerProposals(Reference(model), counts)
    for picture in (image[::-1].copy(), image):
        found = [one for one, _ in quick(picture)]
    assert len(calls) == 2 and len(found[0]) > len(found[2]) > 0
    for count, ours in zip([None, *counts], found, strict=True):
        Shortcuts(proposals=count).change(plain := d2trace.build_model("demo"))
        np.testing.assert_allclose(ours.boxes, Reference(plain)(image).boxes, atol=0.01)


def test_a_model_that_differs_when_sped_up_is_searched_as_it_is(monkeypatch):
    monkeypatch.setattr(faster_steps, "convolve", lambda *given: convolve(*given) * 1.01)
    assert not finds_the_same_sped_up(
        Reference(d2trace.build_model("demo")), read_image(DEMO_IMAGE)
    )


@pytest.mark.parametrize(("missed_every", "images"), [(1, 16), (48, 48)])
def test_only_a_step_near_the_budget_is_run_on_all_the_images(missed_every, images):
    ids, box, seen = list(range(1, 73)), [0, 0, 10, 10], set()
    found = [{"image_id": n, "category_id": 1, "bbox": box, "score": 0.9} for n in ids]
    objects = [{**one, "id": one["image_id"], "area": 100, "iscrowd": 0} for one in found]
    data = {"images": [{"id": n} for n in ids], "categories": [{"id": 1, "name": "a"}]}
    truth = Truth({**data, "annotations": objects}, dict.fromkeys(ids, ""), ["bbox"])

    def run(candidate, wanted):
        if candidate.is_exact:
            return Run([found[n - 1] for n in wanted], 1, [])
        seen.update(wanted)
        return Run([found[n - 1] for n in wanted if (n - 1) % missed_every], 1, [])

    runner = SimpleNamespace(run=run, data=Data(truth, None, None, ids[:48], ids[48:]))
    selection = Selection(runner, 6, True, print)
    assert selection.screen(Shortcuts(100)) == (missed_every > 1) and len(seen) == images


def test_the_descent_steps_over_one_failure_and_stops_at_two():
    steps, tried = {"size": [9, 8, 7, 6, 5, 4], "proposals": [50, 25]}, []

    def fits(candidate):
        tried.append(candidate.size)
        return candidate.size not in failing and candidate.proposals != 25

    for failing, best in [((7, 6), 8), ((8, 6, 5), 7)]:
        assert descend(steps, fits, lambda: True) == Shortcuts(best, 50) and 4 not in tried
        assert (9 in tried) == (8 in failing)  # the leap spares it
    assert descend(steps, fits, lambda: False) == Shortcuts()


def test_the_interval_of_a_loss_holds_the_true_one():
    ids, box = list(range(1, 41)), [0, 0, 10, 10]
    objects = [
        {"id": n, "image_id": n, "category_id": 1, "bbox": box, "area": 100, "iscrowd": 0}
        for n in ids
    ]
    data = {"images": [{"id": n} for n in ids], "categories": [{"id": 1, "name": "a"}]}
    truth = Truth({**data, "annotations": objects}, dict.fromkeys(ids, ""), ["bbox"])
    perfect = [{"image_id": n, "category_id": 1, "bbox": box, "score": 1 - n / 99} for n in ids]
    yardstick, random = Yardstick(truth, ids, perfect), np.random.default_rng(0)
    assert yardstick.worst(perfect) == (100, 0, 0, 0, 0)
    losses = [yardstick.worst([one for one in perfect if random.random() > 0.3]) for _ in range(20)]
    assert sum(loss.low < 30 < loss.high for loss in losses) >= 17
    assert np.mean([loss.error for loss in losses]) == pytest.approx(7.2, rel=0.2)  # the binomial's


@pytest.mark.parametrize(
    ("missed", "words"),
    [((), ""), ((40,), ""), ((1, 2), "small objects falls from 100 to 0"), ((3, 4), "of rare")],
)
def test_a_class_or_a_size_may_not_collapse_within_the_budget(missed, words):
    ids, names = list(range(1, 41)), ["rare", *"abcdefgh"]
    sides, classes = {1: 10, 2: 10}, {n: 0 if n in (3, 4) else 1 + n % 8 for n in ids}
    classes |= dict.fromkeys(range(20, 41), 1)
    found = [
        {"image_id": n, "category_id": classes[n], "bbox": [0, 0, *[sides.get(n, 50)] * 2]}
        for n in ids
    ]
    objects = [{**e, "id": e["image_id"], "area": e["bbox"][2] ** 2, "iscrowd": 0} for e in found]
    data = {"images": [{"id": n} for n in ids], "annotations": objects}
    data["categories"] = [{"id": n, "name": name} for n, name in enumerate(names)]
    found = [{**entry, "score": 0.9} for entry in found]
    yardstick = Yardstick(Truth(data, dict.fromkeys(ids, ""), ["bbox"]), ids, found)
    losses = yardstick.losses([entry for entry in found if entry["image_id"] not in missed])
    why = objection(losses, 15, with_margin=False)
    assert words in why and bool(why) == bool(words)


def test_outputs_that_no_ap_measures_are_known():
    outputs = ["boxes", "masks", "keypoints", "semantic"]
    assert unmeasured(outputs, ["bbox", "segm"]) == ["keypoints", "semantic map"]
    assert not unmeasured(outputs[:3], ["bbox", "segm", "keypoints"])
    assert unmeasured(["boxes", "scores", "classes", "centres"], ["bbox"]) == ["centres"]


@pytest.mark.slow
@pytest.mark.parametrize("labelled", [True, False])
def test_tune_publishes_a_verified_winner_and_resumes(
    labelled, shapes, tmp_path, tmp_path_factory, capsys, monkeypatch
):
    report = tmp_path_factory.mktemp("report") / "tuned.html"
    words = ["tune", "--config", "demo", "--weights", DEMO_WEIGHTS, "--images", shapes / "images"]
    words += ["--annotations", shapes / "annotations.json"] * labelled
    words += ["--output", tmp_path, "--max-ap-loss", "30", "--threads", "1", "--precision", "fp32"]
    words += ["--format", "torchscript" if labelled else "onnx", "--report", report]
    words, threads = list(map(str, words)), torch.get_num_threads()

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as stopped:
        stopped.setattr(CandidateRunner, "exported", interrupt)
        assert main(words) == 130
    screened = {file: file.stat().st_mtime_ns for file in tmp_path.glob("tuning/*/*.json")}
    assert main(words) == 0 and torch.get_num_threads() == threads
    assert len(screened) > 4 and all(file.stat().st_mtime_ns == screened[file] for file in screened)

    manifest, printed = d2trace.load(tmp_path, trust_code=True).manifest, capsys.readouterr()
    assert manifest.verification["detections"] > 10
    assert manifest.preprocessing["min_size"] == (manifest.source["shortcuts"]["size"] or 192)
    assert any(manifest.source["shortcuts"].values()) and manifest.tuning["choice"] in printed.out
    assert (manifest.tuning["searched_images"], manifest.tuning["held_out_images"]) == (8, 4)
    assert ("without annotations" in printed.err) != labelled
    for losses in map(manifest.tuning["held_out_loss"].get, ("bbox", "segm")):
        assert losses["AP"]["before"] > 60 and "AP-circle" in losses
        assert losses["AP"]["low"] <= losses["AP"]["lost"] <= losses["AP"]["high"]
    for part in ("on 4 held-out images", ">chosen<", ">circle<", "image/png", "image/jpeg"):
        assert part in report.read_text()
    assert d2trace.verify_artifact(tmp_path, trust_code=True)["detections"] > 10
    assert str(tmp_path) not in (tmp_path / "manifest.json").read_text()

    report.write_text("my notes")
    assert main(words) == 2 and "did not write it" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["semantic", "panoptic"])
def test_label_maps_are_tuned_by_miou_and_pq(kind, shapes, tmp_path):
    """The semantic model has labels, and the panoptic one is held to its own results."""
    options = {"overrides": ["MODEL.KEYPOINT_ON", "False"], "max_ap_loss": 30, "threads": 1}
    if kind == "semantic":
        options["overrides"] += ["MODEL.META_ARCHITECTURE", "SemanticSegmentor"]
        options["annotations"] = shapes / "semantic"
    options |= {"formats": ["graphmodule"], "precisions": ["fp32"], "report": tmp_path / "r.html"}
    model, out = DATA / "panoptic_keypoints", tmp_path / "out"
    options |= {"weights": f"{model}.safetensors", "images": shapes / "images"}
    manifest = d2trace.tune(f"{model}.yaml", out, **options)
    assert manifest.source["shortcuts"]["size"] < 192
    losses = manifest.tuning["held_out_loss"]
    for loss in [losses["sem_seg"]["mIoU"], losses["sem_seg"]["IoU-sky"]]:
        assert loss["before"] > 80 and 0 < abs(loss["lost"]) < 30
    assert kind == "semantic" or 0 < losses["panoptic_seg"]["PQ"]["lost"] < 30
    assert ">sky<" in (tmp_path / "r.html").read_text()
    scores = d2trace.evaluate(out, shapes / "semantic", shapes / "images")
    assert 60 < scores["artifact"]["sem_seg"]["mIoU"] < 100


def test_with_nothing_that_fits_the_exact_model_is_published(shapes, tmp_path, monkeypatch, caplog):
    """One shortcut crashes, and the others find nothing in the held-out images alone."""
    each_image = CandidateRunner._each_image

    def troubled(runner, candidate, fewer, quick, ids):
        if candidate.shortcuts.proposals:
            os.kill(os.getpid(), signal.SIGKILL)
        if candidate.shortcuts.size and ids[0] in runner.data.held_out:
            return {id_: [Run([], 1, [])] for id_ in ids}
        return each_image(runner, replace(candidate, shortcuts=Shortcuts()), fewer, quick, ids)

    def export(_model, folder, format, precision, **_):
        if precision != "fp32":
            os._exit(3)
        shutil.copytree(ROOT / "tests/data/v1" / format, folder)

    monkeypatch.setattr(CandidateRunner, "_each_image", troubled)
    monkeypatch.setattr("d2trace.workflows.tuning.candidates.export", export)
    monkeypatch.setattr("d2trace.workflows.tuning.candidates.verify_written", lambda *_, **__: None)
    monkeypatch.setattr(run, "steps_for", lambda *_: {"size": [160], "proposals": [50]})
    options = {"formats": ["onnx"], "precisions": ["int8"], "max_ap_loss": 30, "threads": 1}
    options["report"] = tmp_path / "report.html"
    tuning = d2trace.tune("demo", tmp_path / "out", images=shapes / "images", **options).tuning
    assert tuning["exact"] and tuning["choice"] == "as trained; onnx fp32"
    assert tuning["held_out_loss"]["bbox"]["AP"]["lost"] < 0.5 and "exact model" in caplog.text
    report = options["report"].read_text()
    for words in ("on the held-out images, over budget", "(Killed)", "(exit status 3)"):
        assert words in report


def test_forked_work_gives_the_same_results_and_a_failure_stops_no_other():
    layer = torch.nn.Conv2d(8, 8, 3)

    def work(n):
        if n == 2:
            os._exit(9)
        return float(layer(torch.full((1, 8, 64, 64), 1 / n)).sum().detach())

    here = work(1)
    first, died, failed, last = in_processes(work, [1, 2, 0, 1], 2)
    assert first == last == pytest.approx(here, rel=1e-4)
    assert "exit status 9" in str(died) and "ZeroDivisionError" in str(failed)


ORPHANS = """
import multiprocessing, time
from d2trace.workflows.processes import end_with_parent
def work():
    end_with_parent()
    print("started", flush=True)
    time.sleep(100)
for _ in range(2):
    multiprocessing.get_context("fork").Process(target=work).start()
"""


def test_workers_end_with_a_parent_that_is_killed():
    command = [sys.executable, "-c", ORPHANS]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() and parent.stdout.readline()
        parent.kill()
        parent.communicate(timeout=50)  # the pipe is open for as long as any of them lives


def test_bad_input_is_refused_before_the_search(shapes, tmp_path):
    def tune(**options):
        d2trace.tune("demo", tmp_path, **{"images": shapes / "images", **options})

    with pytest.raises(d2trace.InputError, match="at least 9 images"):
        tune(images=DEMO_IMAGE.parent)
    with pytest.raises(d2trace.InputError, match="from 0 to 100"):
        tune(max_ap_loss=float("nan"))
    data = json.loads((shapes / "annotations.json").read_text())
    for entry in data["annotations"]:
        entry.update(bbox=[0, 0, 2, 2], segmentation=None)
    (tmp_path / "wrong.json").write_text(json.dumps(data))
    with pytest.raises(d2trace.InputError, match="nothing to lose"):
        tune(annotations=tmp_path / "wrong.json")


def test_a_cpu_with_bf16_is_spared_the_routes_that_cannot_win_unless_they_are_named(monkeypatch):
    def precisions(has_bf16, *named):
        monkeypatch.setattr(finals, "_has_bf16", lambda: has_bf16)
        return {one.precision for one in finals.finalists(Shortcuts(), [], list(named))}

    assert precisions(False) == {"fp32", "int8", "mixed"}
    assert precisions(True) == {"fp32", "int8", "bf16"}
    assert precisions(True, "mixed") == {"mixed"}
