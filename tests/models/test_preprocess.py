import copy

import numpy as np
import pytest
import torch
from detectron2.config import LazyCall as L
from detectron2.config import get_cfg, instantiate
from detectron2.data import DatasetMapper, build_detection_test_loader
from detectron2.data import transforms as T
from detectron2.engine import DefaultPredictor
from detectron2.structures import BoxMode
from omegaconf import OmegaConf
from PIL import Image

from d2trace.errors import InputError
from d2trace.models import zoo
from d2trace.models.build import build_model
from d2trace.models.preprocess import eager_inputs
from tests.configs import describe

RGB = np.random.default_rng(0).integers(0, 256, (253, 117, 3), np.uint8)
SHORTEST = L(T.ResizeShortestEdge)(short_edge_length=64, max_size=100)


def lazy(mapper=DatasetMapper, **settings):
    settings = {"is_train": False, "augmentations": [SHORTEST], "image_format": "BGR", **settings}
    test = L(build_detection_test_loader)(mapper=L(mapper)(**settings))
    return OmegaConf.create({"model": {}, "dataloader": {"test": test}}, flags={"allow_objects": 1})


def assert_same(ours, theirs):
    torch.testing.assert_close(ours["image"], theirs["image"], rtol=0, atol=0)
    assert (ours["height"], ours["width"]) == (theirs["height"], theirs["width"])


def predictor_inputs(overrides, image):
    cfg = get_cfg()
    cfg.merge_from_file(str(zoo.PRESETS / "demo.yaml"))
    cfg.merge_from_list(overrides)
    predictor = DefaultPredictor(cfg)
    predictor.model = lambda batch: batch
    return describe(cfg), predictor(image)


@pytest.mark.parametrize("overrides", [[], ["INPUT.FORMAT", "RGB"], ["INPUT.MIN_SIZE_TEST", 0]])
def test_a_yaml_config_follows_default_predictor(overrides):
    info, theirs = predictor_inputs(overrides, RGB[:, :, ::-1])
    assert_same(eager_inputs(info, RGB), theirs)


def test_five_bands_follow_default_predictor_on_floats():
    bands = np.concatenate([RGB, 255 - RGB[:, :, :2]], 2)
    overrides = ["MODEL.PIXEL_MEAN", [100.0] * 5, "MODEL.PIXEL_STD", [50.0] * 5]
    info, theirs = predictor_inputs(overrides, bands.astype("float32"))
    assert_same(eager_inputs(info, bands), theirs)
    with pytest.raises(InputError, match="takes height x width x 5.* 253 x 117 x 3"):
        eager_inputs(info, RGB)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"image_format": "RGB", "augmentations": [L(T.Resize)(shape=(40, 50))]},
        {"image_format": "L"},
        {"augmentations": []},
        {"precomputed_proposal_topk": 2},
    ],
)
def test_a_python_config_follows_its_own_test_loader(settings, tmp_path):
    cfg = lazy(**settings)
    info = describe(cfg)
    image = RGB[:, :, : info.rule.channels]
    Image.fromarray(image.squeeze()).save(tmp_path / "a.png")
    record, side = {"file_name": str(tmp_path / "a.png")}, {}
    if info.proposal_limit:
        side["proposals"] = np.float32(
            [[5, 5, 5, 9], [1, 2, 300, 90], [9, 9, 30, 40], [0, 0, 8, 8]]
        )
        record.update(
            proposal_boxes=side["proposals"],
            proposal_objectness_logits=np.zeros(4),
            proposal_bbox_mode=BoxMode.XYXY_ABS,
        )
    loader = copy.deepcopy(cfg.dataloader.test)
    loader.dataset = L(lambda: [record])()
    ((theirs,),) = instantiate(loader)
    ours = eager_inputs(info, image, **side)
    assert_same(ours, theirs)
    if side:
        boxes = [inputs["proposals"].proposal_boxes.tensor for inputs in (ours, theirs)]
        assert len(boxes[0]) == 2 and torch.equal(*boxes)


@pytest.mark.parametrize("channels, order", [(1, "L"), (5, "BGR")])
def test_random_weights_for_other_numbers_of_channels(channels, order):
    overrides = ["INPUT.FORMAT", order, "MODEL.PIXEL_MEAN", [100.0] * channels]
    overrides += ["MODEL.PIXEL_STD", [50.0] * channels]
    model = build_model("demo", overrides=overrides, random_weights=True)
    assert model.d2trace_info.rule.channels == channels
    assert model.backbone.bottom_up.stem.conv1.in_channels == channels


class Inverting(DatasetMapper):
    def __call__(self, record):
        record = super().__call__(record)
        return {**record, "image": 255 - record["image"]}


class Inheriting(Inverting):
    pass


class OwnAnnotations(DatasetMapper):
    """Leaves the pixels alone."""

    def _transform_annotations(self, *args):
        pass


class Equalise(T.Augmentation):
    def get_transform(self, image):
        return T.NoOpTransform()


def own_mapper(**settings):
    return lambda record: record


def with_mapper(mapper):
    cfg = lazy()
    cfg.dataloader.test.mapper = mapper
    return cfg


@pytest.mark.parametrize(
    "cfg, name, code",
    [
        (lazy(Inverting), "Inverting", Inverting.__call__),
        (lazy(Inheriting), "Inverting", Inverting.__call__),
        (lazy(own_mapper), "own_mapper", own_mapper),
        (with_mapper(own_mapper), "own_mapper", own_mapper),
        (lazy(augmentations=[L(Equalise)(), SHORTEST]), "Equalise", Equalise.get_transform),
    ],
)
def test_a_mapper_that_could_change_pixels_is_refused_by_name(cfg, name, code):
    place = rf"{name} \(.*test_preprocess.py:{code.__code__.co_firstlineno}\)"
    with pytest.raises(InputError, match=rf"(?s){place}.*model's forward"):
        describe(cfg)


@pytest.mark.parametrize("change", [0, 1])
def test_a_mapper_with_the_keys_of_detrex_is_tried(change):
    class DetrDatasetMapper:
        __module__ = "detrex.data"

        def __init__(self, augmentation, img_format):
            self.stock = DatasetMapper(False, augmentations=augmentation, image_format=img_format)

        def __call__(self, record):
            return {"image": self.stock(record)["image"] + change}

    cfg = with_mapper(L(DetrDatasetMapper)(augmentation=[SHORTEST], img_format="RGB"))
    if change:
        with pytest.raises(InputError, match="does more than its augmentation says"):
            describe(cfg)
    else:
        assert describe(cfg).rule == describe(lazy(image_format="RGB")).rule


def test_a_mapper_that_cannot_is_taken_and_so_is_the_advice():
    stock = describe(lazy()).rule
    assert describe(lazy(OwnAnnotations)).rule == stock
    advice = "dataloader.test.mapper._target_=detectron2.data.DatasetMapper"
    with pytest.raises(InputError, match=advice):
        describe(lazy(Inverting))
    assert describe(lazy(Inverting), [advice]).rule == stock
