import copy
import json
import shutil

import numpy as np
import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.modeling import FPN
from PIL import Image

from d2trace.errors import InputError
from d2trace.models import zoo
from d2trace.models.build import build_model
from d2trace.models.info import INFO_ATTRIBUTE, InputRule
from tests.configs import describe

MASK_RCNN = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x"


def demo_cfg():
    cfg = get_cfg()
    cfg.merge_from_file(str(zoo.PRESETS / "demo.yaml"))
    return cfg


def same_weights(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


def test_demo_equals_default_predictor_and_finds_the_shapes(tmp_path):
    model = build_model("demo")
    torch.save({"model": model.state_dict()}, tmp_path / "demo.pth")
    cfg = demo_cfg()
    cfg.MODEL.WEIGHTS = str(tmp_path / "demo.pth")
    predictor = DefaultPredictor(cfg)
    image = np.array(Image.open(zoo.DEMO_IMAGE))[:, :, ::-1]
    stock = predictor(image)["instances"]
    predictor.model = model
    ours = predictor(image)["instances"]
    assert torch.equal(ours.scores, stock.scores)
    assert set(ours.pred_classes.tolist()) == {0, 1, 2}
    for grey in (0, 114, 128, 255):
        assert len(predictor(np.full((100, 150, 3), grey, np.uint8))["instances"]) == 0


def test_demo_is_small_and_described():
    model = build_model("demo")
    info = getattr(model, INFO_ATTRIBUTE)
    assert zoo.DEMO_WEIGHTS.stat().st_size < 4e6
    assert not any(module.training for module in model.modules())
    assert info.rule == InputRule("BGR", 192, 320)
    assert info.labels.class_names == ["circle", "square", "triangle"]
    assert info.labels.class_ids == [1, 3, 7]
    assert (info.source["config"], info.source["weights"]) == ("demo", None)


def test_a_config_object_is_untouched_and_its_source_rebuilds_it():
    cfg = demo_cfg()
    cfg.MODEL.DEVICE = "cuda"
    cfg.freeze()
    before = copy.deepcopy(cfg)
    model = build_model(cfg, zoo.DEMO_WEIGHTS, ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.25])
    assert cfg == before and cfg.is_frozen()
    source = json.loads(json.dumps(model.d2trace_info.source))
    again = build_model(source["config"], source["weights"], source["overrides"])
    assert again.roi_heads.box_predictor.test_score_thresh == 0.25
    assert again.d2trace_info == model.d2trace_info
    assert same_weights(model, again)


def test_random_weights_are_repeatable_and_leave_the_random_state():
    torch.manual_seed(5)
    state = torch.get_rng_state()
    first = build_model("demo", random_weights=True)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(6)
    assert same_weights(first, build_model("demo", random_weights=True))
    assert first.d2trace_info.source["random_weights"] is True


def test_random_weights_leave_no_parameter_unset(monkeypatch):
    stock = FPN.__init__

    def init(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        self.unset = torch.nn.Parameter(torch.empty(100))

    monkeypatch.setattr(FPN, "__init__", init)
    torch.use_deterministic_algorithms(True)  # fills empty tensors with NaN
    try:
        assert build_model("demo", random_weights=True).backbone.unset.isfinite().all()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "config, options, message",
    [
        (demo_cfg(), {}, "no weights.*\n.*--random-weights"),
        (model_zoo.get_config(f"{MASK_RCNN}.yaml"), {}, "only an ImageNet backbone"),
        ("demo", {"weights": "absent.pth"}, "absent.pth does not exist"),
        ("demo", {"weights": "a.pth", "random_weights": True}, "Choose one"),
        ("mask_rcnn_R_50_FPN_3x", {}, "Did you mean COCO-InstanceSegmentation/mask_rcnn_R_50"),
        ("demo", {"overrides": ["MODEL.BACKBONE.NAME", "mine"]}, "mine.*\n.*--import"),
        ("demo", {"overrides": ["MODEL.RESNETS.DEPTH", 51]}, "cannot build"),
    ],
    ids=["none", "imagenet", "absent", "both", "name", "unregistered", "unbuildable"],
)
def test_refusals(config, options, message):
    with pytest.raises(InputError, match=message):
        build_model(config, **options)


def test_starting_weights_are_not_taken_for_the_trained_ones(tmp_path):
    cfg = demo_cfg()
    cfg.MODEL.WEIGHTS = str(zoo.DEMO_WEIGHTS)
    (tmp_path / "config.yaml").write_text(cfg.dump())
    assert build_model(tmp_path / "config.yaml").d2trace_info.source["weights"] == cfg.MODEL.WEIGHTS
    shutil.copy(zoo.DEMO_WEIGHTS, tmp_path / "model_final.pth")
    with pytest.raises(InputError, match="--weights .*model_final.pth"):
        build_model(tmp_path / "config.yaml")


@pytest.mark.parametrize(
    "config, zoo_name",
    [
        (MASK_RCNN, f"{MASK_RCNN}.yaml"),
        (model_zoo.get_config_file(f"{MASK_RCNN}.yaml"), f"{MASK_RCNN}.yaml"),
        ("retinanet_r50", "COCO-Detection/retinanet_R_50_FPN_3x.yaml"),
    ],
    ids=["name", "path", "preset"],
)
def test_zoo_models_default_to_their_trained_checkpoint(config, zoo_name, monkeypatch, tmp_path):
    def offline(url, *args, **kwargs):
        raise OSError("offline")

    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    monkeypatch.setattr("iopath.common.download.download", offline)
    with pytest.raises(InputError, match="--weights") as caught:
        build_model(config)
    assert model_zoo.get_checkpoint_url(zoo_name) in str(caught.value)


@pytest.mark.parametrize("name", zoo.preset_names())
def test_presets_know_their_classes(name):
    labels = describe(name).labels
    assert len(labels.class_names) == len(labels.class_ids) > 0


def test_the_zoo_list_holds_whole_detectors_only():
    names = zoo.detection_configs()
    assert len(names) >= 80
    assert "COCO-Detection/fcos_R_50_FPN_1x.py" in names
    assert not [name for name in names if "Base-" in name or "quick" in name]
