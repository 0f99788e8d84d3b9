"""What a trace cannot see is an error with its line, or is exported as eager runs it."""

import contextlib
import itertools
import logging
import math

import pytest
import torch
from detectron2.modeling.roi_heads import fast_rcnn
from torch import nn
from torch.nn.utils import prune

import d2trace
from d2trace.capture.own_code.discovery import own_functions
from d2trace.capture.threshold.constant import AdjustableThreshold
from d2trace.models.scenes import drawn_scene
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.images.reading import read_image
from tests.parity import as_predictor, assert_same, discs
from tests.toy import Toy, toy

CALLS = 0


class Counts(Toy):
    seen = 0

    def finish(self, found):
        self.seen += 1
        return found[found.scores > 0.999] if self.seen > 20 else found  # here


class CountsThroughALocal(Toy):
    def finish(self, found):
        type(self).total = calls = getattr(type(self), "total", 0) + 1
        late = calls > 0 and self.total % 500 == 0
        found.scores = found.scores * (0.5 if late else 1)  # here
        return found


class CountsInAGlobal(Toy):
    def finish(self, found):
        global CALLS
        CALLS += 1
        return found[:1] if CALLS == 10_000 else found  # here


class CountsInABuffer(Toy):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def finish(self, found):
        self.steps += 1
        found.scores = found.scores * (self.steps < 1000)  # here
        return found


class KeepsAHistory(Toy):
    def __init__(self):
        super().__init__()
        self.history = []

    def finish(self, found):
        self.history.append(1)
        return found[:1] if len(self.history) > 99 else found  # here


class SmoothsOverFrames(Toy):
    last = None

    def finish(self, found):
        mean = found.scores.mean()
        found.scores = found.scores + 0.01 * (mean if self.last is None else self.last)  # here
        self.last = mean
        return found


class Swallows(Toy):
    def finish(self, found):
        try:
            if found.scores.untyped_storage().data_ptr() % 2:  # here
                found = found[:1]
        except Exception:
            pass
        return found


class Suppresses(Toy):
    def finish(self, found):
        with contextlib.suppress(RuntimeError, TypeError):
            found.scores = torch.from_numpy(found.scores.numpy() * 0.5)  # here
        return found


@pytest.mark.parametrize(
    ("cls", "named"),
    [
        (Counts, "`model.seen`"),
        (CountsThroughALocal, "`CountsThroughALocal.total`"),
        (CountsInAGlobal, ".CALLS`"),
        (CountsInABuffer, "`model.steps`"),
        (KeepsAHistory, "`model.history`"),
        (SmoothsOverFrames, "`model.last`"),
        (Swallows, "try/except"),
        (Suppresses, "NumPy"),
    ],
)
def test_refused_with_its_line(cls, named):
    with pytest.raises(d2trace.TraceError) as raised:
        d2trace.trace(toy(cls))
    message = str(raised.value)
    assert named in message and f"{__file__}:" in message and "# here" in message


class CachesAndLogs(Toy):
    def __init__(self):
        super().__init__()
        self.calls, self.log, self.gain, self.ticks = 0, [], None, itertools.count()

    def finish(self, found):
        self.calls += 1
        self.log.append(self.calls)
        if self.calls % 100 == 0:
            logging.getLogger(__name__).info("%d images, tick %d", self.calls, next(self.ticks))
        if self.gain is None:
            self.gain = torch.tensor(0.9)
        try:
            import a_package_that_nobody_has  # noqa: F401
        except ImportError:
            found.scores = found.scores * self.gain
        self.last_scores = found.scores
        return found


def test_a_cache_a_log_a_kept_activation_and_a_handled_import_are_fine():
    model, image = toy(CachesAndLogs), drawn_scene(70, 90)
    model([{"image": torch.rand(3, 32, 32), "height": 32, "width": 32}])
    assert not model.last_scores.is_leaf
    found = as_predictor(d2trace.trace(model))(image)
    assert model.calls == 1
    assert assert_same(model, image, found) > 3


class Rescored(Toy):
    def finish(self, found):
        found.scores = found.scores * 0.9
        return found[found.scores > self.test_score_thresh]


class ComputesWithTheThreshold(Toy):
    def finish(self, found):
        return found[found.scores > 1.1 * self.test_score_thresh]


class NeedsARealNumber(Toy):
    def finish(self, found):
        return found[found.scores > torch.tensor([self.test_score_thresh])]


class HandsItToC(Toy):
    def finish(self, found):
        return found[found.scores > math.fabs(self.test_score_thresh) + 0.01]


def test_own_code_follows_a_threshold_that_is_changed_at_load(tmp_path):
    model, image = toy(Rescored), drawn_scene(70, 90)
    d2trace.export(model, tmp_path, format="torchscript")
    counts = []
    for model.test_score_thresh in (0.8, 0.05):
        found = d2trace.load(tmp_path, score_threshold=model.test_score_thresh, trust_code=True)(
            image
        )
        counts.append(assert_same(model, image, found))
    assert 0 < counts[0] < counts[1]


@pytest.mark.parametrize("cls", [ComputesWithTheThreshold, HandsItToC, NeedsARealNumber])
def test_a_threshold_that_python_computes_with_is_not_adjustable(cls, tmp_path, caplog):
    manifest = d2trace.export(toy(cls), tmp_path, format="torchscript")
    assert "threshold is fixed" in manifest.notes[0] and "threshold is fixed" in caplog.text
    with pytest.raises(d2trace.InputError, match=r"test_unseen_by_tracing\.py:\d+"):
        d2trace.load(tmp_path, score_threshold=0.1, trust_code=True)


@pytest.mark.parametrize("use", [lambda x, t: x > t, lambda x, t: t < x, torch.ge, torch.mul])
def test_tensors_meet_the_stored_threshold(use):
    threshold = AdjustableThreshold(0.1, lambda: torch.tensor(0.5), pytest.fail)
    x = torch.tensor([0.3, 0.7])
    assert torch.equal(use(x, threshold), use(x, 0.5))


class FirstImageOnly(Toy):
    def forward(self, inputs):
        mean = torch.stack([one["image"].mean() for one in inputs]).mean()
        results = super().forward([{**one, "image": one["image"] - mean + 99} for one in inputs])
        found = results[0]["instances"]
        return [{"instances": found[found.pred_classes != 0]}, *results[1:]]


def test_a_stock_model_has_no_code_of_its_own_until_detectron2_is_patched(monkeypatch):
    model = d2trace.build_model("demo")
    assert own_functions(model) == []
    monkeypatch.setattr(fast_rcnn, "batched_nms", patch := lambda *_: None)
    assert own_functions(model) == [patch]


def test_each_image_of_a_batch_gets_what_it_gets_alone(tmp_path):
    model, images = toy(FirstImageOnly), [drawn_scene(70, 90, seed) for seed in range(3)]
    manifest = d2trace.export(model, tmp_path, format="torchscript", batch=3)
    assert "on its own" in manifest.notes[0]
    for image, found in zip(images, d2trace.load(tmp_path, trust_code=True).batch(images)):
        assert assert_same(model, image, found) > 0 and found.classes.all()


def test_edited_graphs_replaced_layers_hooks_and_pruning_are_all_exported(tmp_path):
    model, image = d2trace.build_model("demo"), read_image(DEMO_IMAGE)
    prune.l1_unstructured(model.roi_heads.box_head.fc2, "weight", 0.2)
    d2trace.swap_parts(model)
    relu = next(node for node in model.backbone.graph.nodes if "relu" in str(node.target))
    relu.target, relu.args, relu.kwargs = nn.functional.silu, relu.args[:1], {}
    with pytest.raises(d2trace.InputError, match=r"model\.backbone\.recompile\(\)"):
        d2trace.trace(model)
    model.backbone.recompile()
    model.roi_heads.box_head.fc_relu1 = nn.LeakyReLU(0.05)
    model.roi_heads.box_head.register_forward_hook(lambda _, __, result: result * 0.9)

    d2trace.export(model, tmp_path, format="torchscript", sample_images=[image])
    found = d2trace.load(tmp_path, trust_code=True)(image)
    assert assert_same(model, image, found) >= 3
    with pytest.raises(AssertionError):
        assert_same(d2trace.build_model("demo"), image, found)
    with pytest.raises(d2trace.InputError, match="--weights"):
        d2trace.verify_artifact(tmp_path, trust_code=True)


def test_a_half_precision_model_is_widened_with_a_note(tmp_path):
    model = toy().half()
    manifest = d2trace.export(model, tmp_path, format="torchscript")
    assert "--precision fp16" in manifest.notes[0]
    assert model.cells.weight.dtype == torch.float16
    image = discs(70, 90, 2)
    assert assert_same(model.float(), image, d2trace.load(tmp_path, trust_code=True)(image)) > 0
