"""Parts as artifacts: named tensors, free batch and image sizes, and nothing else installed."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, ImageList, Instances
from torch import nn

import d2trace
from d2trace.capture.part.arguments import Call, tensors_of
from d2trace.cli.main import main
from d2trace.formats import uncompiled_formats
from d2trace.models.scenes import drawn_scene
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.symbolic.swap import PART_NAMES, part_paths
from tests import families
from tests.paths import DATA

ALONE = """
import sys
sys.modules.update(detectron2=None, d2trace=None, torch=None)
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
for call in ("0", "1"):
    given = np.load(f"in{call}.npz")
    results = session.run(None, {one.name: given[one.name] for one in session.get_inputs()})
    np.savez(f"out{call}.npz", **dict(zip((one.name for one in session.get_outputs()), results)))
"""
PANOPTIC = DATA / "panoptic_keypoints"
# A model that holds each name of the registry; the panoptic one holds all the others.
HOLDERS = {"head": "retinanet", "pooler": "c4", "res5": "c4"}
WHOLE = ("proposal_generator", "roi_heads")
QUICK = ("roi_heads", "box_pooler", "box_predictor", "mask_head")


@pytest.fixture(scope="module")
def panoptic():
    return d2trace.build_model(f"{PANOPTIC}.yaml", f"{PANOPTIC}.safetensors")


def eager_call(model, path, sizes):
    """The part's inputs by name, and its result, when the model runs on a batch."""
    part, seen = model.get_submodule(path), []

    def before(_, args, kwargs):
        tensors = tensors_of(Call.of(part, args, kwargs, len(sizes), ""))
        seen.append({name: tensor.clone().numpy() for name, tensor in tensors.items()})

    def after(_, __, result):
        result = result[0] if isinstance(result, tuple) and result[1] == {} else result
        if isinstance(result, list) and isinstance(result[0], Instances):
            names = result[0].get_fields()
            columns = [[one.get(name) for one in result] for name in names]
            rows = [torch.cat([getattr(v, "tensor", v) for v in column]) for column in columns]
            counts = torch.tensor([len(one) for one in result])
            result = {**dict(zip(names, rows)), "image_index": torch.repeat_interleave(counts)}
        elif not isinstance(result, dict):
            result = dict(enumerate(torch.utils._pytree.tree_leaves(result)))
        seen.append({name: tensor.clone().numpy() for name, tensor in result.items()})

    pixels = [drawn_scene(*size, seed)[:, :, ::-1].copy() for seed, size in enumerate(sizes)]
    first = part.register_forward_pre_hook(before, with_kwargs=True)
    with first, part.register_forward_hook(after), torch.no_grad():
        model([{"image": torch.tensor(one).permute(2, 0, 1)} for one in pixels])
    return seen[:2]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in (*PART_NAMES, *WHOLE)
    ],
)
def test_each_part_runs_in_onnx_runtime_alone_at_unseen_sizes(name, panoptic, tmp_path):
    model = families.build(HOLDERS[name]) if name in HOLDERS else panoptic
    path = next(one for one in (*part_paths(model), *WHOLE) if one.rpartition(".")[2] == name)
    d2trace.export(model, tmp_path, part=path, format="onnx")
    calls = [
        eager_call(model, path, sizes)
        for sizes in ([(150, 230)], [(260, 120), (90, 110), (200, 100), (130, 70)])
    ]
    for number, (inputs, _) in enumerate(calls):
        np.savez(tmp_path / f"in{number}.npz", **inputs)
    subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, check=True)
    for number, (_, expected) in enumerate(calls):
        found = np.load(tmp_path / f"out{number}.npz")
        for place, key in enumerate(found):
            wanted = expected[key if key in expected else place]
            assert wanted.size
            np.testing.assert_allclose(found[key], wanted, atol=1e-3 * np.abs(wanted).max())


@pytest.mark.slow
@pytest.mark.parametrize("format", uncompiled_formats())
def test_three_artifacts_chain_into_the_detector(format, tmp_path, capsys):
    choice = ["--standalone"] if format == "graphmodule" else ["--format", format]
    for path in ("backbone", *WHOLE):
        words = ["trace", "--config", "demo", "--part", path, "--output", str(tmp_path / path)]
        assert main([*words, *choice]) == 0
    assert "values agree" in capsys.readouterr().out
    backbone, rpn, heads = (
        d2trace.load(tmp_path / path, trust_code=True) for path in ("backbone", *WHOLE)
    )
    model = d2trace.build_model("demo")
    pixels = [drawn_scene(150, 200 - 30 * seed, seed) for seed in range(2)]
    batch = [{"image": torch.tensor(one).permute(2, 0, 1)} for one in pixels]
    images = model.preprocess_image(batch)

    features = backbone(images.tensor)
    found = heads(features, rpn(features, images.image_sizes), images.image_sizes)
    with torch.no_grad():
        expected = model.inference(batch, do_postprocess=False)
    for index, one in enumerate(expected):
        assert len(one) > 1
        own = found["image_index"] == index
        np.testing.assert_allclose(found["pred_boxes"][own], one.pred_boxes.tensor, atol=0.01)
        np.testing.assert_allclose(found["pred_masks"][own], one.pred_masks, atol=0.001)

    with pytest.raises(d2trace.InputError, match="Pad it to a multiple of 32"):
        backbone(np.zeros((1, 3, 64, 70), np.float32))
    with pytest.raises(d2trace.InputError, match="lacks image_sizes"):
        rpn(features)
    assert main(["predict", str(tmp_path / "backbone"), str(DEMO_IMAGE)]) == 2
    assert "one part of a model" in capsys.readouterr().err
    assert main(["verify", "--trust-code", str(tmp_path / "backbone")]) == 0
    assert (
        main(["verify", "--trust-code", str(tmp_path / "backbone"), "MODEL.FPN.FUSE_TYPE", "avg"])
        == 1
    )


class Neck(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(4, 2, 3, padding=1)

    def forward(self, maps, gain=1.0):
        coarse = nn.functional.interpolate(maps["coarse"], maps["fine"].shape[2:])
        mixed = self.mix(maps["fine"] + coarse) * gain
        return {"mixed": mixed, "mean": mixed.mean((2, 3))}


def test_a_module_with_no_config_exports_from_an_example(tmp_path):
    neck = Neck()
    example = {"fine": torch.zeros(1, 4, 8, 8), "coarse": torch.zeros(1, 4, 4, 4)}
    manifest = d2trace.export(neck, tmp_path, example_inputs=(example, 2.0), format="onnx")
    assert manifest.notes == ["the argument `gain` is fixed at 2.0"] and neck.training
    maps = {"fine": torch.rand(5, 4, 22, 10), "coarse": torch.rand(5, 4, 11, 5)}
    found = d2trace.load(tmp_path)(maps)
    assert list(found) == ["mixed", "mean"]
    for name, wanted in neck(maps, 2.0).items():
        np.testing.assert_allclose(found[name], wanted.detach(), atol=1e-5)


class Crops(nn.Module):
    """Loops over the images of a batch, as the RPN and the ROI heads do."""

    def forward(self, images, boxes):
        results = []
        for pixels, size, own in zip(images.tensor, images.image_sizes, boxes):
            own = own[own.area() > 10]
            results.append(Instances(size, pred_boxes=own, shade=own.area() * pixels.mean()))
        return results


@pytest.mark.parametrize("format", uncompiled_formats())
def test_a_loop_over_images_takes_any_batch_in_every_format(format, tmp_path):
    sides = [[2, 5, 6], [1], [], [7, 4]]
    boxes = [Boxes(torch.tensor([[0.0, 0, n, n] for n in row]).view(-1, 4)) for row in sides]
    example = ImageList(torch.rand(1, 3, 8, 8), [(8, 8)]), boxes[:1]
    d2trace.export(Crops(), tmp_path, example_inputs=example, format=format)
    images = ImageList(torch.rand(4, 3, 9, 5), [(9, 5)] * 4)
    rows = {"boxes": Boxes.cat(boxes), "boxes_image_index": [0, 0, 0, 1, 3, 3]}
    found = d2trace.load(tmp_path, trust_code=True)(images=images, **rows)
    assert found["image_index"].tolist() == [0, 0, 3, 3]
    wanted = torch.cat([one.shade for one in Crops()(images, boxes)])
    np.testing.assert_allclose(found["shade"], wanted, rtol=1e-5)
    with pytest.raises(Exception, match="not in the batch"):
        d2trace.load(tmp_path, trust_code=True)(images=images.tensor[:3], **rows)


def test_a_wrong_stand_in_is_caught(tmp_path):
    class Shifted(nn.Module):
        @d2trace.symbolic_override(lambda self, x: x + 1)
        def forward(self, x):
            return x + len(x)

    with pytest.raises(d2trace.VerificationError, match="2 times the batch"):
        d2trace.export(Shifted(), tmp_path / "out", example_inputs=torch.rand(1, 3))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--part backbone --batch 2", "--batch has no effect"),
        ("--part backbone --target gpu", "add --standalone"),
        ("--part backbone --format onnx --precision fp16", "--precision has no effect"),
        ("--part backbone --standalone --run-eval", "--run-eval has no effect"),
        ("--standalone", "Add --part"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(words, advice, tmp_path, capsys):
    assert main(["trace", "--config", "demo", "--output", str(tmp_path / "o"), *words.split()]) == 2
    assert advice in capsys.readouterr().err and not (tmp_path / "o").exists()
