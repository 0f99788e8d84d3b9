import torch
from torch import nn
from torchvision.ops import roi_align

from d2trace.capture.graph.editing import aten, calls
from tests.formats.passes.graphs import graph_of, run_passes, saved


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores, self.offsets = nn.Conv2d(8, 3, 1), nn.Conv2d(8, 12, 1)
        self.first = nn.Linear(8 * 2 * 2, 6)
        self.register_buffer("boxes", torch.tensor([[0.0, 0, 0, 4, 4], [0, 1, 2, 3, 5]]))
        self.register_buffer("order", torch.tensor([3, 0, 1, 4]))

    def forward(self, image):
        results, pooled = {}, [image.new_zeros(1, 8, 2, 2)]
        for level, features in enumerate((image, -image)):
            results[f"scores{level}"] = self.scores(features).mul_(2)
            results[f"offsets{level}"] = self.offsets(features)
            pooled.append(roi_align(features, self.boxes, 2))
        rows = torch.cat(pooled).index_select(0, self.order)
        return results | {"rows": self.first(rows.flatten(1)).relu_()}


class Predictors(Heads):
    def forward(self, image):
        levels = [(self.scores(x), self.offsets(x)) for x in (image, -image)]
        return {
            "scores": levels[0][0].mul_(2) + levels[1][0],
            "offsets": levels[0][1] * levels[1][1],
        }


def after(name, module):
    torch.manual_seed(0)
    graph, image = graph_of(module, torch.zeros(1, 8, 6, 6), [2, 3]), torch.randn(1, 8, 7, 9)
    used = run_passes(graph, [name])
    with torch.no_grad():
        torch.testing.assert_close(graph(image), module(image))
    return graph, used


def test_rows_are_sorted_after_the_first_layer():
    graph, used = after("late_sort", Heads())
    assert used == ["late_sort"]
    (sort,) = calls(graph, aten.index_select.default)
    assert sort.meta["val"].shape == (4, 6)


def test_predictors_of_one_map_are_one_layer_with_one_weight():
    graph, used = after("merge_predictors", Predictors())
    assert used == ["merge_predictors"]
    layers = calls(graph, aten.conv2d.default)
    assert [layer.meta["val"].shape[1] for layer in layers] == [15, 15]
    assert len({layer.args[1].target for layer in layers}) == 1


def test_the_merged_layers_reach_a_file(tmp_path):
    module, image = Predictors(), torch.randn(1, 8, 7, 9)
    load, used = saved(module, image, [2, 3], "onnx", tmp_path)
    assert "merge_predictors" in used
    with torch.no_grad():
        torch.testing.assert_close(load()(image), module(image))


def test_layers_with_other_work_between_them_stay_apart():
    assert after("merge_predictors", Heads())[1] == []
