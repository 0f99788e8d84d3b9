import pytest
import torch
from torch import nn

from d2trace.formats.openvino import winograd_by_rows
from tests.formats.passes.graphs import saved


class Level(nn.Module):
    def __init__(self):
        super().__init__()
        self.output, self.hidden = (nn.Conv2d(256, 256, 3, padding=1) for _ in range(2))
        self.predictor = nn.Conv2d(256, 5, 1)

    def forward(self, image):
        features = self.output(image)
        return {"features": features, "scores": self.predictor(self.hidden(features).relu())}


def exported(module, folder, batch=1):
    return saved(
        module, torch.zeros(batch, 256, 8, 8), [2, 3], "openvino", folder, precision="bf16"
    )


@pytest.mark.parametrize("batch", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_any_height_gives_the_convolutions_results(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(winograd_by_rows, "has_matrix_units", lambda: False)
    torch.manual_seed(0)
    load, used = exported(module := Level(), tmp_path, batch)
    assert "winograd_by_rows" in used
    assert (tmp_path / "model.xml").read_text().count('type="BatchToSpace"') == 2
    run = load()
    for size in (1, 1), (6, 13), (7, 2), (12, 5):
        image = torch.randn(batch, 256, *size)
        with torch.no_grad():
            torch.testing.assert_close(run(image), module(image), atol=0.05, rtol=0)


@pytest.mark.slow
def test_it_is_left_out_where_products_are_cheap(tmp_path, monkeypatch):
    monkeypatch.setattr(winograd_by_rows, "has_matrix_units", lambda: True)
    _, used = exported(Level(), tmp_path)
    assert "half_precision" in used and "winograd_by_rows" not in used
