"""Structured fields, whole-image outputs, any number of channels, and models without boxes."""

import json
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import tifffile
import torch
from detectron2.structures import Boxes, Instances

import d2trace
from d2trace.cli.main import main
from d2trace.formats import uncompiled_formats
from d2trace.models.scenes import drawn_scene
from tests.parity import assert_same
from tests.toy import Toy, toy


@dataclass
class Pose:
    centre: torch.Tensor
    size: torch.Tensor
    absent: None = None

    def __len__(self):
        return len(self.centre)


class Range(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Multispectral(Toy):
    channels = 5

    def describe(self, found, one):
        found.pose = Pose(found.pred_boxes.get_centers(), found.pred_boxes.area())
        image = one["image"]
        stats = {"range": Range(image.amin((1, 2)), image.amax((1, 2))), "both": (image.mean(),)}
        return {"instances": found, "colour": image.mean((1, 2)), "stats": stats}


@pytest.mark.parametrize("format", uncompiled_formats())
def test_a_dataclass_field_an_image_level_tensor_and_five_channels(format, tmp_path, capsys):
    model, image = toy(Multispectral), drawn_scene(50, 70, seed=7, channels=5)
    manifest = d2trace.export(model, tmp_path / "out", format=format)
    assert manifest.inputs[0].shape == ["height", "width", 5]
    assert {spec.name: spec.per for spec in manifest.outputs[3:]} == {
        "pose.centre": "detection",
        "pose.size": "detection",
        "colour": "image",
        "stats.range.low": "image",
        "stats.range.high": "image",
        "stats.both.0": "image",
    }
    found = d2trace.load(tmp_path / "out", trust_code=True)(image)
    assert assert_same(model, image, found) > 5
    assert found.image_extras["colour"].shape == (5,) and "colour" not in found.extras
    instances = d2trace.to_instances(found)
    torch.testing.assert_close(instances[:2].pose.size, instances.pred_boxes.area()[:2])

    tifffile.imwrite(tmp_path / "bands.tif", image, photometric="minisblack", planarconfig="contig")
    assert (
        main(["predict", str(tmp_path / "out"), str(tmp_path / "bands.tif"), "--trust-code"]) == 0
    )
    record = json.loads(capsys.readouterr().out)
    assert json.dumps(record).count('"colour"') == 1
    assert [one["score"] for one in record["detections"]] == found.scores.tolist()


class MasksAlone(Toy):
    def finish(self, found):
        height, width = found.image_size
        left, top, right, bottom = found.pred_boxes.tensor[:, :, None, None].unbind(1)
        y, x = torch.arange(height)[:, None], torch.arange(width)
        return Instances(
            found.image_size,
            pred_boxes=Boxes(torch.zeros(len(found), 4)),
            pred_masks=((x >= left) & (x < right) & (y >= top) & (y < bottom)).float(),
            scores=found.scores * 0 + 0.75,
            pred_classes=found.pred_classes * 0,
        )


@pytest.mark.parametrize(("format", "precision"), [("onnx", "fp32"), ("torchscript", "fp16")])
def test_boxes_that_are_all_zero_come_from_the_masks(format, precision, tmp_path):
    report = d2trace.export(
        toy(MasksAlone), tmp_path, format=format, precision=precision
    ).verification
    assert "box_error" not in report and report["detections"] > 20
    found = d2trace.load(tmp_path, trust_code=True)(drawn_scene(64, 96))
    assert len(found) > 5
    for box, mask in zip(found.boxes, found.masks):
        rows, columns = np.nonzero(mask)
        assert box.tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
