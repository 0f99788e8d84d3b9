import re

import pytest

import d2trace
from d2trace.formats import uncompiled_formats
from tests.families import FAMILIES, build
from tests.paths import ROOT

SUPPORT = ROOT / "docs" / "support.md"
# `make test` runs each family once, in the quickest format unless it is named here.
# tests/formats/test_contract.py has Mask R-CNN in every format.
# `make test-all` runs every pair.
IN_CI = {
    "semantic": "onnx",
    "rpn": "onnx",
    "rotated": "graphmodule",
}
PAIRS = [
    pytest.param(
        family, format, marks=[pytest.mark.slow] * (format != IN_CI.get(family, "torchscript"))
    )
    for family in FAMILIES
    for format in uncompiled_formats()
]


@pytest.mark.parametrize(("family", "format"), PAIRS)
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
