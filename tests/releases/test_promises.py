"""Programs and files of every release keep working. tests/formats opens the version-1 artifacts."""

import ast
import inspect
import json
import sys
from pathlib import Path

import pytest
import torch
from detectron2.structures import Boxes, Instances

import d2trace
from d2trace.capture.detector.pillow_order import installed_order, when_very_tall
from d2trace.manifest import Manifest
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.images.reading import read_image
from d2trace.verify.branches.account import NO_DETECTIONS, ONE_DETECTION, proven_at_export
from d2trace.verify.detector.reference import Reference
from tests.paths import DATA
from tests.releases.interface import find, interface

RELEASES = {file.stem: json.loads(file.read_text()) for file in DATA.glob("interfaces/*.json")}


def assert_calls_still_work(name, before, now):
    def by_position(parameters):
        return [one for one in parameters if "POSITIONAL" in one]

    assert by_position(now)[: len(by_position(before))] == by_position(before), name
    assert set(before) <= set(now), name
    for added in set(now) - set(before):
        assert " VAR_" in added or not added.endswith(" required"), name


@pytest.mark.parametrize("release", RELEASES)
def test_every_public_name_and_flag_still_takes_what_it_took(release):
    before, now = RELEASES[release], interface()
    for name, parameters in before["functions"].items():
        assert_calls_still_work(name, parameters, now["functions"][name])
    for name, members in before["classes"].items():
        for member, parameters in members.items():
            assert hasattr(find(name), member), f"{name}.{member}"
            if parameters is not None:
                assert_calls_still_work(name, parameters, now["classes"][name][member])
    for command, flags in before["commands"].items():
        present = now["commands"][command]
        for flag, old in flags.items():
            assert present[flag]["takes"] == old["takes"], flag
            assert not present[flag]["choices"] or {*old["choices"]} <= {*present[flag]["choices"]}
        assert all(flags[flag]["required"] for flag in present if present[flag]["required"])


def test_editors_see_every_public_name():
    statements = ast.walk(ast.parse(inspect.getsource(d2trace)))
    imports = [one for one in statements if isinstance(one, ast.ImportFrom)]
    declared = {a.asname: f"{one.module}.{a.name}" for one in imports for a in one.names}
    for name in d2trace.__all__:
        assert find(declared[name]) is getattr(d2trace, name)
    assert Path(d2trace.__file__).with_name("py.typed").is_file()


def test_parts_saved_by_the_first_release_open_and_run():
    model = d2trace.build_model("demo", overrides=["MODEL.RESNETS.NORM", "FrozenBN"])
    boxes = Boxes(torch.tensor([[4.0, 6, 50, 40], [0, 0, 250, 240]]))
    maps = [torch.rand(1, 32, 64 >> level, 64 >> level) for level in range(4)]
    pooled = torch.rand(2, 32, 14, 14)

    def masks(head):
        found = Instances((256, 256), pred_boxes=boxes, pred_classes=torch.tensor([2, 0]))
        return head(pooled, [found])[0].pred_masks

    calls = {
        "backbone.bottom_up.res2": lambda part: part(maps[0][:, :16]),
        "roi_heads.box_pooler": lambda part: part(maps, [boxes]),
        "roi_heads.mask_head": masks,
    }
    for path, call in calls.items():
        part = torch.load(DATA / "parts-v1" / f"{path}.pt", weights_only=False)
        assert isinstance(part, torch.fx.GraphModule)
        expected = call(model.get_submodule(path))
        assert expected.std() > 0
        torch.testing.assert_close(call(part), expected)


STORED = DATA / "53c73ee"


def test_an_artifact_of_53c73ee_runs_and_passes_both_checks():
    found = d2trace.load(STORED / "graphmodule")(DEMO_IMAGE)
    assert {one.class_name for one in found} == {"circle", "square", "triangle"}
    assert d2trace.verify_artifact(STORED / "graphmodule", recorded=True)["detections"] > 4
    if installed_order() is when_very_tall:  # as the Pillow that exported it
        assert d2trace.verify_artifact(STORED / "graphmodule")["detections"] > 20
    else:
        with pytest.raises(d2trace.VerificationError, match=r"(?s)on tall.*resizes as the Pillow"):
            d2trace.verify_artifact(STORED / "graphmodule")


def test_an_old_report_proves_nothing_of_exactly_one_detection():
    manifest = Manifest.read(STORED / "graphmodule")
    assert [*proven_at_export(manifest, {NO_DETECTIONS, ONE_DETECTION})] == [NO_DETECTIONS]


def test_both_kinds_of_part_of_53c73ee_open_and_run():
    model, pooled = d2trace.build_model("demo"), torch.rand(3, 32, 7, 7)
    (found,) = d2trace.load(STORED / "part")(pooled).values()
    torch.testing.assert_close(torch.tensor(found), model.roi_heads.box_head(pooled))
    part = torch.load(STORED / "saved_part" / "backbone.bottom_up.res3.pt", weights_only=False)
    maps = torch.rand(1, model.backbone.bottom_up.res3[0].in_channels, 9, 9)
    torch.testing.assert_close(part(maps), model.backbone.bottom_up.res3(maps))
    assert found.std() > 0 and part(maps).std() > 0


@pytest.mark.skipif(
    (sys.version_info[:2], torch.__version__[:5]) != ((3, 12), "2.10."),
    reason="a saved model needs the Python and torch that saved it",
)
def test_a_model_that_53c73ee_saved_finds_what_it_found():
    """It has a traced backbone, and a box head that was readied for quantization."""
    model = d2trace.build_model("demo", STORED / "saved_model.pt", trust_code=True)
    found = Reference(model)(read_image(DEMO_IMAGE))
    expected = json.loads((STORED / "saved_model.found.json").read_text())
    assert found.classes.tolist() == expected["classes"] != []
    assert abs(found.boxes - expected["boxes"]).max() < 0.1
