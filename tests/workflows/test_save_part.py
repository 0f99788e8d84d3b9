import pytest
import torch

import d2trace
from d2trace.tracing import overrides
from d2trace.workflows.save_part import save_part


@pytest.fixture
def model():
    return d2trace.build_model("demo")


def test_saved_part_loads_and_is_never_overwritten(model, tmp_path):
    assert save_part(model, "backbone", tmp_path).values > 1000
    x = torch.randn(1, 3, 32, 64)
    part = torch.load(tmp_path / "backbone.pt", weights_only=False)
    torch.testing.assert_close(part(x), model.backbone(x))
    with pytest.raises(d2trace.InputError, match="already exists"):
        save_part(model, "backbone", tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["backbone.pt"]


def test_wrong_path_lists_the_valid_ones(model, tmp_path):
    with pytest.raises(d2trace.InputError, match="proposal_generator.rpn_head"):
        save_part(model, "rpn", tmp_path)


def test_wrong_stand_in_is_rejected(model, tmp_path, monkeypatch):
    monkeypatch.setattr(overrides, "_overrides", [])
    d2trace.symbolic_override(lambda self, x: self.fc2(self.fc1(x.flatten(1))))(
        type(model.roi_heads.box_head).forward
    )
    with pytest.raises(d2trace.VerificationError, match="differs from eager"):
        save_part(model, "roi_heads.box_head", tmp_path)
    assert not list(tmp_path.iterdir())
