import runpy

import numpy as np
import torch
from pycocotools.coco import COCO

from d2trace.models.build import build_model
from tests.paths import ROOT

SHAPES = runpy.run_path(str(ROOT / "datasets" / "shapes.py"))


def test_the_coco_file_holds_the_seeded_scenes(tmp_path):
    coco = COCO(SHAPES["write_coco"](tmp_path, 3, seed=4))
    for index in range(3):
        scene = SHAPES["make_scene"](4 + index)
        masks = [coco.annToMask(annotation) for annotation in coco.imgToAnns[index + 1]]
        assert np.array_equal(masks, [shape.mask for shape in scene.shapes])
        assert np.array_equal(np.sum(masks, axis=0), scene.semantic == 0)


def test_the_trained_panoptic_keypoint_model_finds_the_scene():
    config = ROOT / "tests" / "data" / "panoptic_keypoints.yaml"
    model = build_model(config, config.with_suffix(".safetensors"))
    scene = SHAPES["make_scene"](1, count=3)
    with torch.no_grad():
        result = model([{"image": torch.from_numpy(scene.image).flip(2).permute(2, 0, 1)}])[0]
    centres = torch.tensor(np.array([shape.keypoints[0] for shape in scene.shapes])).float()
    assert torch.cdist(centres, result["instances"].pred_keypoints[:, 0, :2]).amin(1).max() < 10
    assert (result["sem_seg"].argmax(0).numpy() == scene.semantic).mean() > 0.85
    assert {segment["isthing"] for segment in result["panoptic_seg"][1]} == {True, False}
    assert model.d2trace_info.labels.semantic_names == SHAPES["SEMANTIC_NAMES"]
