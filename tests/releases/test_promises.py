"""Programs and files of every release keep working. tests/formats opens the version-1 artifacts."""

import ast
import inspect
import json
from pathlib import Path

import pytest
import torch
from detectron2.structures import Boxes, Instances

import d2trace
from tests.releases.interface import find, interface

DATA = Path(__file__).parents[1] / "data"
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
