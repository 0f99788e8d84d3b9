"""From a trained detector, through quantization or pruning, to a verified file."""

import json
import runpy
import threading

import onnx
import pytest
import torch
from detectron2.structures import BitMasks
from detectron2.utils.events import EventStorage
from torch import nn
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_qat_fx
from torch.fx.experimental.optimization import fuse
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import d2trace
from d2trace.cli.main import main
from d2trace.models.running import network_input
from d2trace.models.weights.fingerprint import state_digest
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.symbolic.swap import trace_part
from d2trace.verify.samples import picture_for
from tests.capture.quantized.recipes import by_fx
from tests.paths import ROOT
from tests.symbolic.conftest import make_batch, make_model
from tests.toy import toy

TOOL = ROOT / "tools" / "quantize_and_prune.py"


def quantized_toy():
    model = toy()
    images = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    model.cells = by_fx(nn.Sequential(model.cells), images * 4 - 2)
    return model


@pytest.mark.parametrize(
    "format",
    ["graphmodule", "onnx"]
    + [pytest.param(n, marks=pytest.mark.slow) for n in ("torchscript", "openvino")],
)
def test_a_quantized_model_is_verified_as_lossy_and_left_as_it_was(format, tmp_path):
    model = quantized_toy()
    before = state_digest(model)
    manifest = d2trace.export(model, tmp_path, format=format)
    assert manifest.precision == "int8" and manifest.verification["detections"] > 10
    assert manifest.verification["loss"]["scores"] < 0.01
    assert state_digest(model) == before
    notes = " ".join(manifest.notes)
    assert "observers were still on" in notes
    assert ("int8 layers in float" in notes) == (format in ("graphmodule", "torchscript"))


def test_a_file_with_other_scales_is_caught(tmp_path, monkeypatch):
    from d2trace.capture.quantized.grid import Grid

    def coarse(quantizer, path):
        return Grid(1.0, 64, 0, 127)

    monkeypatch.setattr("d2trace.capture.quantized.simulate.grid_of", coarse)
    with pytest.raises(d2trace.VerificationError, match="int8"):
        d2trace.export(quantized_toy(), tmp_path / "out", format="onnx", precision="int8")


@pytest.mark.parametrize(
    "options", [{"precision": "fp16"}, {"precision": "int8", "calibrate": "."}]
)
def test_it_is_not_quantized_twice(options, tmp_path):
    with pytest.raises(d2trace.InputError, match="quantized already"):
        d2trace.export(quantized_toy(), tmp_path, format="onnx", **options)


def test_a_quantized_part_is_not_passed_off_as_fp32(tmp_path):
    with pytest.raises(d2trace.InputError, match="this one is quantized"):
        d2trace.export(quantized_toy(), tmp_path, part="cells", format="onnx")


def labelled_batch(model):
    """The demo's picture, labelled by the model."""
    image = network_input(model, picture_for(model.d2trace_info.rule))
    with torch.no_grad():
        found = model.eval()([{"image": image}])[0]["instances"]
    found.gt_boxes, found.gt_classes = found.pred_boxes, found.pred_classes
    found.gt_masks = BitMasks(found.pred_masks)
    return [{"image": image, "instances": found}]


def train(model, batch, steps=1, rate=1e-5):
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    with EventStorage():
        for _ in range(steps):
            optimizer.zero_grad()
            sum(model.train()(batch).values()).backward()
            optimizer.step()
    return model.eval()


def int8_weights(folder):
    stored = onnx.load(folder / "model.onnx").graph.initializer
    return sum(one.data_type == onnx.TensorProto.INT8 and len(one.dims) > 1 for one in stored)


@pytest.mark.slow
def test_from_training_to_an_int8_file(tmp_path):
    torch.manual_seed(0)
    model = d2trace.build_model("demo")
    batch = labelled_batch(model)
    paths = d2trace.prepare_qat(model)
    assert [path.rpartition(".")[2] for path in paths] == [
        "backbone",
        "rpn_head",
        "box_head",
        "mask_head",
    ]
    train(model, batch)
    assert [n for n, p in model.named_parameters() if p.requires_grad and p.grad is None] == []
    with pytest.raises(d2trace.InputError, match="quantized already"):
        d2trace.prepare_qat(model)

    d2trace.save_model(model, saved := tmp_path / "qat.pt")
    options = {"weights": saved, "trust_code": True, "sample_images": [DEMO_IMAGE]}
    manifest = d2trace.export("demo", tmp_path / "out", format="onnx", **options)
    assert manifest.precision == "int8" and max(manifest.verification["loss"].values()) < 0.1
    assert int8_weights(tmp_path / "out") == 53 + 8 + 1 + 2 + 2


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "openvino"])
@pytest.mark.parametrize("recipe", ["pt2e", "fx"])
def test_converted_backbone_and_heads(recipe, format, tmp_path):
    torch.manual_seed(0)
    model = d2trace.build_model("demo")
    batch = labelled_batch(model)
    if recipe == "pt2e":
        paths, convert = d2trace.prepare_qat(model), convert_pt2e
    else:
        mapping = get_default_qat_qconfig_mapping(torch.backends.quantized.engine)
        mapping.set_object_type(nn.ConvTranspose2d, None)
        names = "backbone", "proposal_generator.rpn_head", "roi_heads.box_head"
        paths, convert = {path: trace_part(model, path) for path in names}, convert_fx
        paths["roi_heads.mask_head"] = d2trace.symbolic_trace(model.roi_heads.mask_head.layers)
        for path, part in paths.items():
            d2trace.replace_part(model, path, prepare_qat_fx(fuse(part).train(), mapping, ()))
    train(model, batch)
    for path in paths:
        d2trace.replace_part(model, path, convert(model.get_submodule(path)))
    manifest = d2trace.export(model, tmp_path, format=format, sample_images=[DEMO_IMAGE])
    assert "quantize_linear" in manifest.passes and manifest.verification["detections"] > 5


@pytest.mark.slow
@pytest.mark.parametrize("convert", [False, True])
def test_the_first_releases_recipe(convert, tmp_path):
    torch.manual_seed(0)
    model = d2trace.build_model("demo")
    batch, eager = labelled_batch(model), model.backbone

    def with_interface(graph):
        for name in ("output_shape", "size_divisibility", "padding_constraints"):
            setattr(graph, name, getattr(eager, name, None))
        return graph

    folded = fuse(d2trace.symbolic_trace(eager.eval())).train()
    mapping = get_default_qat_qconfig_mapping(torch.backends.quantized.engine)
    model.backbone = with_interface(prepare_qat_fx(folded, mapping, (torch.rand(1, 3, 64, 64),)))
    train(model, batch)
    if convert:
        model.backbone = with_interface(convert_fx(model.backbone))
    d2trace.export(model, tmp_path / "out", format="onnx", sample_images=[DEMO_IMAGE])
    assert int8_weights(tmp_path / "out") == 53 + 8
    d2trace.save_model(model, saved := tmp_path / "qat.pt")
    assert d2trace.verify_artifact(tmp_path / "out", "demo", weights=saved, trust_code=True)[
        "passed"
    ]


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    model, saved = d2trace.build_model("demo"), tmp_path_factory.mktemp("pruned") / "pruned.pt"
    runpy.run_path(str(TOOL))["prune"](model, 0.25)
    d2trace.save_model(model, saved)
    return model.eval(), saved


def test_a_pruned_model_is_saved_whole(pruned):
    model, saved = pruned
    again = d2trace.build_model("demo", saved, trust_code=True)
    stock = d2trace.build_model("demo").roi_heads.box_head.fc1
    assert again.roi_heads.box_head.fc1.in_features == stock.in_features * 3 / 4
    assert state_digest(again) == state_digest(model)
    x = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(again.backbone(x), model.backbone(x), rtol=0, atol=0)
    assert again.d2trace_info.source["weights"] == str(saved)


def test_what_a_saved_model_would_ignore_is_refused(pruned, tmp_path):
    _, saved = pruned
    with pytest.raises(d2trace.InputError, match="--trust-code"):
        d2trace.build_model("demo", saved)
    refused = {
        "SCORE_THRESH_TEST cannot change": ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0.9"],
        "takes BGR images": ["INPUT.FORMAT", "RGB"],
    }
    for message, overrides in refused.items():
        with pytest.raises(d2trace.InputError, match=message):
            d2trace.build_model("demo", saved, overrides, trust_code=True)
    smaller = d2trace.build_model("demo", saved, ["INPUT.MIN_SIZE_TEST", "96"], trust_code=True)
    assert smaller.d2trace_info.rule.min_size == 96
    state, key = d2trace.build_model("demo").state_dict(), "backbone.bottom_up.res3.1.conv2.weight"
    torch.save({**state, key: state[key][:-1]}, tmp_path / "state.pth")
    with pytest.raises(d2trace.InputError, match="d2trace.save_model"):
        d2trace.build_model("demo", tmp_path / "state.pth")


def test_a_failed_save_keeps_the_earlier_file(tmp_path):
    model, saved = quantized_toy(), tmp_path / "model.pt"
    d2trace.save_model(model, saved)
    before, lock = saved.read_bytes(), threading.Lock()
    model.register_forward_hook(lambda *_: lock.locked() or None)
    with pytest.raises(d2trace.InputError, match="cannot be saved.*lock"):
        d2trace.save_model(model, saved)
    assert saved.read_bytes() == before and list(tmp_path.iterdir()) == [saved]


@pytest.mark.slow
def test_every_command_takes_a_saved_model(pruned, tmp_path, capsys):
    out = str(tmp_path / "out")
    model = ["--config", "demo", "--weights", str(pruned[1]), "--trust-code"]
    assert main(["trace", *model, "--format", "onnx", "--output", out]) == 0
    assert d2trace.load(out).manifest.precision == "fp32"
    assert main(["verify", out]) == 2 and "--trust-code" in capsys.readouterr().err
    assert main(["verify", out, "--trust-code"]) == 0
    assert main(["bench", out, "--trust-code", "--rounds", "1", "--threads", "1"]) == 0
    assert "did not run" not in capsys.readouterr().out

    height, width = picture_for(pruned[0].d2trace_info.rule).shape[:2]
    names = pruned[0].d2trace_info.labels.class_names
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [9, 9, 40, 40], "area": 1600}
    data = {
        "images": [{"id": 1, "file_name": DEMO_IMAGE.name, "height": height, "width": width}],
        "annotations": [{**box, "iscrowd": 0}],
        "categories": [{"id": n + 1, "name": name} for n, name in enumerate(names)],
    }
    (truth := tmp_path / "truth.json").write_text(json.dumps(data))
    places = ["--annotations", str(truth), "--images", str(DEMO_IMAGE.parent)]
    assert main(["eval", out, *places, "--as-json", *model]) == 0
    assert set(json.loads(capsys.readouterr().out)) == {"artifact", "eager"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "config, parts",
    [
        ("COCO-Detection/retinanet_R_50_FPN_1x.yaml", 2),
        ("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml", 4),
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml", 3),
        ("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", 6),
    ],
)
def test_other_families_train_and_evaluate_at_any_size(config, parts):
    model = make_model(config, **{"MODEL.RETINANET.SCORE_THRESH_TEST": 0.0})
    assert len(d2trace.prepare_qat(model)) == parts
    train(model, make_batch(64, 96), rate=1e-6)
    assert all(one.grad.isfinite().all() for one in model.parameters() if one.requires_grad)
    assert len(model(make_batch(33, 150, images=1))[0]["instances"])
