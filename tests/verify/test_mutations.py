"""Plants faults between a right artifact and the verifier. Each one must be caught."""

import copy

import numpy as np
import pytest

import d2trace
from d2trace.capture.threshold.constant import limits_of, threshold_moved
from d2trace.capture.working_copy import working_copy
from d2trace.manifest import Manifest, TensorSpec
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.detections import Detections
from d2trace.runtime.images.reading import read_image
from d2trace.signature import KNOWN_OUTPUTS
from d2trace.verify.detector.reference import Reference
from d2trace.verify.detector.suite import DetectorSuite
from d2trace.verify.driver import Verifier
from d2trace.verify.routes import Route
from tests.paths import DATA

MODEL = DATA / "panoptic_keypoints"
ROWS = ("boxes", "scores", "classes", "masks", "keypoints", "features", "area")


def add_own_outputs(model, args, results):
    for one, result in zip(args[0], results):
        result["instances"].area = result["instances"].pred_boxes.area() * 1e-7
        result["colour"] = one["image"].mean((1, 2))


class Remembering(Reference):
    """Runs each image once, for all the faults."""

    def __init__(self, model):
        super().__init__(model)
        self.known = {}

    def __call__(self, image, proposals=None, jitter=None):
        threshold = self.model.roi_heads.box_predictor.test_score_thresh
        key = image.shape, hash(image.tobytes()), threshold, jitter
        if key not in self.known:
            self.known[key] = super().__call__(image, proposals, jitter)
        return self.known[key]


@pytest.fixture(scope="module")
def reference():
    words = ["TEST.DETECTIONS_PER_IMAGE", "12"]
    model = d2trace.build_model(f"{MODEL}.yaml", f"{MODEL}.safetensors", words)
    model = working_copy(model, None, features=True)
    model.register_forward_hook(add_own_outputs)
    return Remembering(model)


class Faulty:
    """Gives the reference's own results, and then `fault(outputs, call)` changes them."""

    def __init__(self, reference, fault, score_threshold=None):
        self.reference, self.fault, self.threshold = reference, fault, score_threshold

    def batch(self, images):
        return [self(image, slot) for slot, image in enumerate(images)]

    def __call__(self, image, slot=0):
        def eager(threshold):
            with threshold_moved(self.reference.model, threshold):
                return copy.deepcopy(self.reference(image).outputs)

        outputs = eager(self.threshold)
        call = {"slot": slot, "size": image.shape[:2], "threshold": self.threshold, "eager": eager}
        self.fault(outputs, call)
        return Detections(image.shape[:2], outputs, per_image=["colour"])


def verify(reference, fault, precision, batch=None, stock_fault=None):
    sample = read_image(DEMO_IMAGE)
    kinds = {**KNOWN_OUTPUTS, "area": ("detection", "plain"), "colour": ("image", "plain")}
    manifest = Manifest(
        "onnx",
        [TensorSpec("image", "uint8", ["height", "width", 3])],
        [TensorSpec(name, "float32", [], *kinds[name]) for name in reference(sample).outputs],
        precision=precision,
        batch=batch,
        thresholds=limits_of(reference.model),
    )
    faults = {"d2trace.load": fault, **({"stock": stock_fault} if stock_fault else {})}
    routes = [
        Route(name, lambda one=one, **options: Faulty(reference, one, **options))
        for name, one in faults.items()
    ]
    return Verifier(DetectorSuite(manifest, reference, {"shapes": sample}), routes).run()


def right(outputs, call):
    pass


def change(name, function):
    return lambda outputs, call: outputs.update({name: function(outputs[name])})


def keep(choose):
    def fault(outputs, call):
        rows = np.arange(len(outputs["scores"]))[choose(outputs)]
        outputs.update({name: outputs[name][rows] for name in ROWS})
        segments = outputs["segments"]
        segments[:, 3] = [
            [*rows, n].index(n) % max(len(rows), 1) if n >= 0 else n for n in segments[:, 3]
        ]

    return fault


def only(when, fault):
    return lambda outputs, call: fault(outputs, call) if when(call, outputs) else None


def first_row(name, function):
    return change(name, lambda rows: np.concatenate([function(rows[:1]), rows[1:]]))


def swap_segment_ids(outputs, call):
    ids = outputs["panoptic"]
    outputs["panoptic"] = np.where(ids == ids.max(), 1, np.where(ids == 1, ids.max(), ids))


def stuck_threshold(outputs, call):
    outputs.update(call["eager"](None))


def finds_something_anyway(outputs, call):
    outputs.update(outputs if len(outputs["scores"]) else call["eager"](None))


FAR_BOXES = change("boxes", lambda boxes: boxes + (boxes[:, 2:3] - boxes[:, :1]) * 0.4)
# Far past what int8 may lose, so both judges must refuse them.
GROSS = {
    "boxes moved": (FAR_BOXES, "boxes|detections"),
    "x and y swapped": (change("boxes", lambda b: b[:, [1, 0, 3, 2]]), "boxes|masks|keyp|detect"),
    "scores flattened": (change("scores", lambda s: 0.5 + s * 0.2), "scores|detections"),
    "classes rotated": (change("classes", lambda c: (c + 1) % 3), "boxes|masks|keyp|detections"),
    "a class never reported": (keep(lambda o: o["classes"] != 1), "class|boxes|masks|keyp|missing"),
    "masks empty": (change("masks", np.zeros_like), "masks"),
    "masks of the next detection": (change("masks", lambda m: np.roll(m, 1, 0)), "masks"),
    "keypoints in another order": (change("keypoints", lambda k: np.roll(k, 1, 1)), "keypoint"),
    "keypoint scores zero": (change("keypoints", lambda k: k * np.float32([1, 1, 0])), "keypoint"),
    "features NaN": (change("features", lambda f: f * np.nan), "features"),
    "features in another order": (change("features", lambda f: f[:, ::-1]), "features"),
    "a small field doubled": (change("area", lambda a: a * 2), "area"),
    "a field of the image halved": (change("colour", lambda c: c / 2), "colour"),
    "a field missing": (lambda outputs, call: outputs.pop("area"), "outputs"),
    "semantic map upside down": (change("semantic", lambda s: s[::-1]), "semantic"),
    "semantic map of one label": (change("semantic", lambda s: s * 0 + 1), "semantic"),
    "panoptic map upside down": (change("panoptic", lambda p: p[::-1]), "panoptic"),
    "segment ids swapped": (swap_segment_ids, "panoptic"),
    "wrong on tall images": (only(lambda c, _: c["size"][0] > 4 * c["size"][1], FAR_BOXES), "tall"),
    "wrong on tiny images": (only(lambda c, _: max(c["size"]) < 40, FAR_BOXES), "tiny"),
    "threshold stuck": (stuck_threshold, "at a score threshold"),
    "never empty": (finds_something_anyway, "no detections"),
}
# Just past fp32's limits, or in one detection alone.
FINE = {
    "one box off": (first_row("boxes", lambda b: b + 0.4), "boxes"),
    "one score off": (first_row("scores", lambda s: s - 0.002), "scores"),
    "one class off": (first_row("classes", lambda c: (c + 1) % 3), "detections"),
    "one mask shifted": (first_row("masks", lambda m: np.roll(m, 2, 2)), "masks"),
    "one keypoint off": (
        first_row("keypoints", lambda k: k + np.float32([0.4, 0, 0])),
        "keypoints",
    ),
    "features 2% high": (change("features", lambda f: f * 1.02), "features"),
    "a small field 3% high": (change("area", lambda a: a * 1.03), "area"),
    "a field of the image 1% high": (change("colour", lambda c: c * 1.01), "colour"),
    "semantic map shifted": (change("semantic", lambda s: np.roll(s, 1, 1)), "semantic"),
    "panoptic map shifted": (change("panoptic", lambda p: np.roll(p, 2, 1)), "panoptic"),
    "the last detection lost": (keep(lambda o: np.s_[:-1]), "missing"),
    "a detection twice": (
        keep(lambda o: [*range(len(o["scores"])), 0][: len(o["scores"]) * 2]),
        "unexp",
    ),
    "one short at the limit": (
        only(lambda _, o: len(o["scores"]) == 12, keep(lambda o: np.s_[:-1])),
        "missing",
    ),
}


@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_right_artifact_passes_on_every_kind_of_case(reference, precision, batch):
    report = verify(reference, right, precision, batch, stock_fault=right)
    names = {image["name"] for image in report["images"]}
    assert names >= {"tall", "tiny", "odd", "larger", "a higher threshold", "no detections"}
    assert report["detections"] > 25
    # Its background is a segment in every image.
    assert report["not_covered"] == ["a result without segments: no image gave one"]
    if precision == "int8":
        outputs = {*ROWS, "semantic", "panoptic", "colour"} - {"classes"}
        assert outputs <= set(report["loss"]) and len(report["class_loss"]) == 3


@pytest.mark.parametrize(
    ("precision", "name"),
    [*((precision, name) for precision in ("fp32", "int8") for name in GROSS)]
    + [("fp32", name) for name in FINE],
)
def test_a_planted_fault_is_caught_and_named(reference, precision, name):
    fault, named = {**GROSS, **FINE}[name]
    with pytest.raises(d2trace.VerificationError, match=named):
        verify(reference, fault, precision)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("name", ["boxes moved", "masks empty", "a field of the image halved"])
def test_a_fault_in_a_later_slot_of_a_batch_is_caught(reference, precision, name):
    fault = only(lambda call, _: call["slot"] == 2, GROSS[name][0])
    with pytest.raises(d2trace.VerificationError):
        verify(reference, fault, precision, batch=3)


def test_a_batch_that_repeats_its_first_image_is_caught(reference, monkeypatch):
    monkeypatch.setattr(Faulty, "batch", lambda self, images: [self(images[0])] * len(images))
    with pytest.raises(d2trace.VerificationError, match="image 2 of the batch"):
        verify(reference, right, "fp32", batch=3)


def test_a_fault_of_the_stock_runtime_alone_is_caught(reference):
    with pytest.raises(d2trace.VerificationError, match="run by stock"):
        verify(reference, right, "fp32", stock_fault=FINE["one score off"][0])


def test_a_case_on_which_the_model_raises_is_not_dropped(reference):
    def refuse_small(model, args):
        if args[0][0]["height"] < 40:
            raise ValueError("too small")

    fresh = Reference(copy.deepcopy(reference.model))
    fresh.model.register_forward_pre_hook(refuse_small)
    manifest = d2trace.load(MODEL.parent / "v1" / "onnx").manifest
    route = Route("file", lambda **options: Faulty(reference, right, **options))
    with pytest.raises(d2trace.VerificationError, match=r"(?s)fails on tiny.*test_mutations.py"):
        Verifier(DetectorSuite(manifest, fresh, {}), [route]).run()
