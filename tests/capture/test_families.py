import re
from pathlib import Path

import pytest

import d2trace
from d2trace.formats import uncompiled_formats
from tests.families import FAMILIES, build

SUPPORT = Path(__file__).parents[2] / "docs" / "support.md"
# TorchScript is the quickest to write and read back; `make test-all` runs the others.
EVERY_FORMAT = [
    pytest.param(f, marks=[] if f == "torchscript" else pytest.mark.slow)
    for f in uncompiled_formats()
]
# Left to `make test-all`: other tests export them, or hold their stand-ins to eager.
VARIANTS = {"faster_rcnn", "mask_rcnn", "dc5", "sync_bn", "class_agnostic", "resnext", "regnet"}
VARIANTS |= {"deformable_v1", "panoptic", "keypoint", "group_norm", "deeplab", "point_rend"}
VARIANTS |= {"c4", "lvis", "rpn", "fcos", "deformable_v2", "rotated", "cascade", "fast_rcnn"}


@pytest.mark.parametrize("format", EVERY_FORMAT)
@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.slow] * (f in VARIANTS)) for f in FAMILIES]
)
def test_family_finds_what_eager_finds_at_unseen_sizes(family, format, tmp_path):
    manifest = d2trace.export(build(family), tmp_path, format=format)
    report, outputs = manifest.verification, [spec.name for spec in manifest.outputs]
    assert len({tuple(image["size"]) for image in report["images"]}) == 5
    assert "labels_in_groups" in manifest.passes or family != "semantic"
    if outputs != ["semantic"]:
        assert report["detections"] >= 10
        assert not any("found nothing" in note for note in report["notes"])


def test_every_family_in_the_docs_has_a_test():
    table = SUPPORT.read_text().split("<!-- families -->")[1]
    assert set(re.findall(r"\w+", table)) == set(FAMILIES)
