"""What `export` and `verify` are given: predictors, live models, and their checkpoints."""

import pytest
import torch
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.engine import DefaultPredictor

import d2trace
from d2trace.cli.main import main
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.images.reading import read_image
from tests.workflows.test_training import demo_config


@pytest.fixture
def predictor(tmp_path):
    cfg = demo_config()
    cfg.MODEL.WEIGHTS = str(tmp_path / "start.pth")
    torch.save({"model": d2trace.build_model("demo").state_dict()}, cfg.MODEL.WEIGHTS)
    return DefaultPredictor(cfg)


def test_a_default_predictor_is_exported_as_it_runs_and_verify_asks_for_its_weights(
    predictor, tmp_path, capsys
):
    predictor.aug = ResizeShortestEdge([160, 160], 300)
    with torch.no_grad():
        predictor.model.roi_heads.box_predictor.bbox_pred.bias += 0.3  # as if trained further
    folder, image = tmp_path / "out", read_image(DEMO_IMAGE)
    d2trace.export(predictor, folder, format="torchscript", sample_images=[image])
    found, expected = (
        d2trace.load(folder, trust_code=True)(image),
        predictor(image[:, :, ::-1])["instances"],
    )
    assert len(found) >= 3
    torch.testing.assert_close(
        torch.tensor(found.boxes), expected.pred_boxes.tensor, rtol=0, atol=0.01
    )

    assert main(["verify", str(folder), "--config", "demo", "--trust-code"]) == 2
    assert "Pass the checkpoint of that moment with --weights" in capsys.readouterr().err
    assert (
        d2trace.verify_artifact(folder, predictor, sample_images=[image], trust_code=True)[
            "detections"
        ]
        > 10
    )


def test_a_predictor_with_a_call_of_its_own_is_refused(predictor, tmp_path):
    class Flips(DefaultPredictor):
        def __call__(self, image):
            return super().__call__(image[:, ::-1])

    predictor.__class__ = Flips
    with pytest.raises(d2trace.InputError, match="Flips has a __call__ of its own"):
        d2trace.export(predictor, tmp_path / "out")
