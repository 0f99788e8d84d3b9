import numpy as np
import pytest
import torch
from torch.nn import functional as F

from d2trace.capture.graph.exporting import export_graph
from d2trace.formats.passes import dead_code, small_masks
from d2trace.runtime.detections import Detections
from d2trace.settings import ExportSettings
from d2trace.verify.judges.matching import _off_outline

VALUES = F.interpolate(torch.randn(1, 5, 3, 3, generator=torch.Generator().manual_seed(0)), (9, 11))


def up(values, size=(36, 44), **options):
    return F.interpolate(values, size, **{"mode": "bilinear", **options})


def edited(values):
    values = up(values)
    values[..., :5] = 1
    return values[0] > 0


def captured(masks_of):
    class Model(torch.nn.Module):
        def forward(self, values):
            return {"masks": masks_of(values)}

    graph = export_graph(Model(), {"values": VALUES}, {"values": {}})
    dead_code.apply(graph)
    return graph


@pytest.mark.parametrize(
    "masks_of",
    [
        lambda v: (up(up(v)[..., :33, :41], (150, 97))[0][torch.arange(3) * 2] > 0).float() > 0.5,
        lambda v: up(up(v.sigmoid()[0].unsqueeze(1)), (7, 5)).squeeze(1) > 0.45,
        lambda v: next(iter(up(v)))[v[0, :, 0, 0] < 0.5][:, :-3].sigmoid() > 0.5,
        lambda v: up(v)[0, 1:] > 99,
        lambda v: (up(v) > 0).float()[0][torch.arange(2) + 1] > 0.5,
    ],
)
def test_the_runtime_gives_the_models_masks(masks_of):
    graph, wanted = captured(masks_of), masks_of(VALUES).numpy()
    assert small_masks.apply(graph, ExportSettings())
    dead_code.apply(graph)
    graph.recompile()
    outputs = {name: value.numpy() for name, value in graph(VALUES).items()}
    assert outputs["small_masks"].shape == (len(wanted), 9, 11) and len(wanted) > 1
    found = Detections(wanted.shape[1:], {**outputs, "boxes": np.zeros((len(wanted), 4))})
    assert np.array_equal(found.masks, wanted) and not found.extras


@pytest.mark.parametrize(
    "masks_of",
    [
        edited,
        lambda v: up(v, mode="bicubic")[0] > 0,
        lambda v: up(v, align_corners=True)[0] > 0,
        lambda v: up(v)[0, :, 2:] > 0,
        lambda v: up(v)[0].transpose(1, 2) > 0,
        lambda v: up(v)[0, :, :, torch.arange(4)] > 0,
        lambda v: up(v)[0].sigmoid() > 0.6,
        lambda v: up((v > 0).float())[0] > 0.5,
        lambda v: up(v, (10, 12))[0] > 0,
    ],
)
def test_any_other_masks_stay_whole(masks_of):
    assert not small_masks.apply(captured(masks_of), ExportSettings())


def test_a_box_may_differ_from_its_mask_only_by_pixels_on_the_threshold():
    values = np.full((1, 4, 6), -1, np.float32)
    values[0, 1:3, 1:3], values[0, 1, 3] = 1, -1e-5

    def distance(*box):
        outputs = {"small_masks": values, "mask_steps": np.array([[4, 6, 4, 6]])}
        return _off_outline(Detections((4, 6), {**outputs, "boxes": np.float32([box])}), 0)

    assert [distance(1, 1, right, 3) for right in (2, 3, 4, 5)] == [1, 0, 0, 2]
    assert distance(0, 0, 0, 0) == 3
