"""Models that users write: traced as written, or refused with the override to add."""

import copy
import sys

import pytest
import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances

import d2trace
from d2trace.models.scenes import drawn_scene
from tests.families import build
from tests.parity import as_predictor, assert_same


class Soften(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        return torch.from_numpy(scores.numpy() * 0.5)


class Filtering:
    def forward(self, images, features, proposals, targets=None):
        (found,), losses = super().forward(images, features, proposals, targets)
        found.area = found.pred_boxes.area()
        found.scores = Soften.apply(found.scores)
        return [found[found.pred_classes % 3 != 0][:6]], losses


class ShiftedRPN(RPN):
    def _decode_proposals(self, anchors, pred_anchor_deltas):
        return [boxes + 3 for boxes in super()._decode_proposals(anchors, pred_anchor_deltas)]


class Inverting(GeneralizedRCNN):
    def forward(self, batched_inputs):
        (result,) = super().forward(batched_inputs)
        result["instances"].pred_masks = ~result["instances"].pred_masks
        return [result]


class BranchesOnSize(GeneralizedRCNN):
    def preprocess_image(self, batched_inputs):
        images = super().preprocess_image(batched_inputs)
        if images.tensor.shape[-1] > 128:
            images.tensor = images.tensor * 2
        return images


@pytest.fixture
def model():
    return build("c4")


def names_now():
    owners = [Boxes, Instances, ImageList, Soften, RPN, torch.nn.functional]
    owners += [m for name, m in sys.modules.items() if name.startswith("detectron2.modeling")]
    return [{k: v for k, v in vars(o).items() if not k.startswith("__w")} for o in owners]


def test_subclasses_extra_fields_and_a_registered_rewrite(model, tmp_path):
    model.__class__, model.roi_heads.__class__ = Inverting, make_heads(model)
    model.proposal_generator.__class__ = ShiftedRPN
    rewrite = d2trace.register_rewrite(Soften.apply, lambda scores: scores * 0.5)
    try:
        manifest = d2trace.export(model, tmp_path, format="torchscript")
    finally:
        rewrite.remove()
    assert "Soften.apply" in manifest.rewrites
    # The model changed its masks after pasting, so their probabilities would be wrong.
    assert [spec.name for spec in manifest.outputs] == [
        "boxes",
        "scores",
        "classes",
        "masks",
        "area",
    ]
    found = d2trace.load(tmp_path, trust_code=True)(image := drawn_scene(90, 131, seed=9))
    assert 0 < assert_same(model, image, found) <= 6
    assert (found.classes % 3).all()


def make_heads(model):
    return type("Heads", (Filtering, type(model.roi_heads)), {"__module__": __name__})


def test_a_failed_trace_says_what_to_write_and_changes_nothing(model):
    model.roi_heads.__class__ = make_heads(model)
    model.train()
    state, names = copy.deepcopy(model.state_dict()), names_now()
    with pytest.raises(d2trace.TraceError) as raised:
        d2trace.trace(model)
    message = str(raised.value)
    assert "model.roi_heads: it hands a tensor to NumPy" in message
    assert f"{__file__}:" in message and "scores.numpy()" in message
    assert f'register_rewrite("{__name__}:Soften.apply", stand_in)' in message
    assert "def stand_in(scores)" in message
    assert names_now() == names
    assert all(part.training for part in model.modules())
    assert type(model.roi_heads.box_predictor.test_score_thresh) is float
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_branch_on_the_image_size_is_never_baked_in(model):
    model.__class__ = BranchesOnSize
    predictor = as_predictor(d2trace.trace(model))
    for image in (drawn_scene(96, 110), drawn_scene(96, 150)):
        assert assert_same(model, image, predictor(image))


def test_trace_gives_a_plain_graph_with_features_in_the_order_of_the_boxes(model):
    graph = d2trace.trace(model, features=True)
    assert isinstance(graph, torch.fx.GraphModule)
    assert not any("device" in node.kwargs for node in graph.graph.nodes)
    found = as_predictor(graph)(image := drawn_scene(96, 128))
    images = model.preprocess_image(
        [{"image": torch.tensor(image[..., ::-1].copy()).permute(2, 0, 1)}]
    )
    with torch.no_grad():
        maps = [model.backbone(images.tensor)["res4"]]
        wanted = model.roi_heads._shared_roi_transform(maps, [Boxes(torch.tensor(found.boxes))])
    assert len(found) == 10
    torch.testing.assert_close(torch.tensor(found.features), wanted.mean((2, 3)), atol=1e-3, rtol=0)


def test_a_live_model_needs_its_config(model):
    del model.d2trace_info
    with pytest.raises(d2trace.InputError, match="config=cfg"):
        d2trace.trace(model)
