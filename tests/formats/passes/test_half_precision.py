"""16 bits keep to the layers that they can hold, and are verified with their own rounding."""

import numpy as np
import openvino
import pytest
import torch
from torch import nn

import d2trace
from d2trace.capture.graph.editing import aten, calls
from d2trace.capture.graph.exporting import exporting
from d2trace.formats import get_format
from d2trace.formats.base import LoadOptions
from d2trace.formats.passes import half_precision
from d2trace.formats.rounding import to_bf16
from d2trace.manifest import TensorSpec
from d2trace.settings import ExportSettings
from d2trace.signature import Signature
from tests.formats.passes.graphs import graph_of, run_passes, saved
from tests.toy import Toy, toy


class Chain(nn.Module):
    """Gives the same for any `scale`, in fp32."""

    def __init__(self, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (nn.Conv2d(4, 4, 1) for _ in range(3))
        with torch.no_grad():
            self.a.weight *= scale
            self.a.bias *= scale
            self.b.weight /= scale

    def forward(self, image):
        return {"y": self.c(self.b(self.a(image).relu()).relu())}


def in_fp32(graph):
    weights = {name: value for name, value in graph.named_buffers() if "weight" in name}
    return "".join(sorted(n[0] for n, value in weights.items() if value.dtype == torch.float32))


@pytest.mark.parametrize(
    ("scale", "brightness", "kept"),
    [(1, 1, ""), (1e6, 1, "ab"), (1e-7, 1, "ab"), (100, 100, "ab"), (1, 1e6, "abc")],
)
def test_a_layer_that_fp16_cannot_hold_stays_in_fp32(scale, brightness, kept):
    chain = Chain(scale)
    image = torch.randn(2, 4, 5, 5) * brightness
    graph = graph_of(chain, image, [0])
    run_passes(graph, ["half_precision"], image)
    assert in_fp32(graph) == kept
    assert all(note.endswith(", ".join(kept)) for note in graph.meta.get("notes", ()))
    for harder in (image, image * 10):
        wanted = chain(harder)["y"]
        assert (graph(harder)["y"] - wanted).norm() < 0.01 * wanted.norm()


def test_a_layer_that_no_example_reached_stays_in_fp32():
    graph = graph_of(Chain(), torch.zeros(2, 4, 5, 5), [0])
    run_passes(graph, ["half_precision"], torch.zeros(0, 4, 5, 5))
    assert in_fp32(graph) == "abc"


class Times(nn.Module):
    """Three layers that multiply by 3, 1/4 and 1. Each product is exact in fp32."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Conv2d(1, 1, 1, bias=False) for _ in range(3)))
        for layer, factor in zip(self.layers, (3, 0.25, 1)):
            nn.init.constant_(layer.weight, factor)

    def forward(self, image):
        return {"y": self.layers(image)}


@pytest.mark.parametrize("format", ["onnx", "openvino", "graphmodule", "torchscript"])
def test_the_verified_arithmetic_is_fp16_to_the_bit(format, tmp_path):
    ones = torch.ones(2, 1, 4, 4)
    examples = lambda: [{"image": ones.numpy()}]  # noqa: E731
    load, _ = saved(Times(), ones, [0], format, tmp_path, precision="fp16", examples=examples)
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = every_half[np.isfinite(every_half)].astype(np.float32)
    image = torch.tensor(np.concatenate([halves, halves * 1.0003])).reshape(-1, 1, 4, 4)
    wanted = ((image.half().float() * 3).half().float() / 4).half().float()
    assert wanted.isinf().any()
    if (chosen := get_format(format)).widens_16_bits:
        (copy := tmp_path / "copy").mkdir()
        chosen.write_rounding_copy(tmp_path, copy)
        signature = Signature((), (TensorSpec("y", "float32", []),))
        run = chosen.open(copy, signature, LoadOptions(threads=1))
        found = torch.tensor(run({"image": image.numpy()})["y"])
    else:
        found = torch.cat([load()(part)["y"] for part in image.split(200)[::5]])
        wanted = torch.cat(wanted.split(200)[::5])
    assert torch.equal(found, wanted)


def test_the_verified_arithmetic_is_bf16_to_the_bit():
    operators = {"Abs": torch.abs, "Less": torch.lt, "Where": torch.where}
    operators |= {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul}
    exact = (torch.arange(2**16, dtype=torch.int32) << 16).view(torch.float32)
    exact = exact[(exact.abs() < 1e30) & (exact.abs() > 1e-30)]
    values = torch.cat([exact, exact * 1.001, exact * 1.003, torch.tensor([0, torch.inf])])
    found = to_bf16(lambda name, *inputs: operators[name](*inputs), values)
    assert torch.equal(found, values.bfloat16().float()) and not torch.equal(found, values)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.boxes, self.masks = (nn.Conv2d(4, 4, 1) for _ in range(4))
        self.c = nn.Linear(4, 3)

    def forward(self, image):
        first = self.a(image).relu()
        x = (self.b(first) + first).relu()
        boxes = self.boxes(x).mean((2, 3)) * first.shape[2]
        return {"boxes": boxes, "scores": self.c(x.mean((2, 3))).sigmoid(), "masks": self.masks(x)}


def test_in_bf16_the_layers_that_give_scores_and_boxes_stay_in_fp32(tmp_path):
    saved(Heads(), torch.ones(2, 4, 5, 5), [2], "openvino", tmp_path, precision="bf16")
    model = openvino.Core().read_model(tmp_path / "model.xml")
    types = {
        node.friendly_name: node.get_element_type().get_type_name()
        for node in model.get_ops()
        if "_weight" in node.friendly_name
    }
    assert types == {
        **dict.fromkeys(["a_weight_bf16", "b_weight_bf16", "masks_weight_bf16"], "bf16"),
        **dict.fromkeys(["boxes_weight", "c_weight"], "f32"),
    }


def test_in_bf16_the_layer_on_the_pixels_stays_in_fp32():
    class Stem(nn.Sequential):
        def forward(self, image):
            return {"y": super().forward(image)}

    layers = Stem(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1))
    graph = graph_of(layers, torch.ones(1, 3, 5, 5), [2])
    with exporting():
        half_precision.apply(graph, ExportSettings(precision="bf16"))
    types = [layer.meta["val"].dtype for layer in calls(graph, aten.conv2d.default)]
    assert types == [torch.float32, torch.bfloat16]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["openvino", "graphmodule"])
def test_bf16_rounds_on_any_cpu_when_it_is_verified(format, tmp_path):
    model, image = Heads(), torch.randn(2, 4, 7, 5)
    load, used = saved(model, image, [2], format, tmp_path, precision="bf16")
    assert ("fused_layers" in used) == (format == "graphmodule")
    run = load()
    if (chosen := get_format(format)).widens_16_bits:
        (copy := tmp_path / "copy").mkdir()
        chosen.write_rounding_copy(tmp_path, copy)
        outputs = tuple(TensorSpec(name, "float32", []) for name in ("boxes", "scores", "masks"))
        session = chosen.open(copy, Signature((), outputs), LoadOptions(threads=1))
        run = lambda x: {k: torch.tensor(v) for k, v in session({"image": x.numpy()}).items()}  # noqa: E731
    found = run(image)
    torch.testing.assert_close(found, model(image), atol=0.03, rtol=0.02)
    assert torch.equal(found["masks"], found["masks"].bfloat16().float())
    assert not torch.equal(found["scores"], found["scores"].bfloat16().float())


class Loud(Toy):
    """Its first layer, which only a branch holds, gives values over 65504."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        self.last = nn.Linear(1, 1, bias=False)
        for layer, factor in ((self.loud, 1e3), (self.quiet, 1e-3 * 1.1), (self.last, 0.9)):
            nn.init.constant_(layer.weight, factor)

    def finish(self, found):
        if found.scores.sum() > 1:
            loud = self.loud(found.scores[:, None] * 1e3)
            found.pred_boxes.tensor = found.pred_boxes.tensor * self.last(
                (self.quiet(loud) / 1e3 / found.scores[:, None]).nan_to_num(0, 0, 0)
            )
        return found


@pytest.mark.parametrize(
    "format",
    ["torchscript", *(pytest.param(name, marks=pytest.mark.slow) for name in ("onnx", "openvino"))],
)
def test_an_export_names_the_layers_that_stay(format, tmp_path):
    manifest = d2trace.export(toy(Loud), tmp_path, format=format, precision="fp16")
    assert "2 of 4 layers stay in fp32" in manifest.notes[0]
    assert manifest.notes[0].endswith("loud, quiet")
    emulated = {
        "emulated fp16 arithmetic" in case["routes"] for case in manifest.verification["images"]
    }
    assert emulated == {format != "torchscript"}


@pytest.mark.parametrize("format", ["onnx", pytest.param("openvino", marks=pytest.mark.slow)])
def test_an_overflow_that_only_true_fp16_shows_is_refused(format, tmp_path, monkeypatch):
    monkeypatch.setattr(half_precision, "out_of_range", lambda *_: set())
    with pytest.raises(d2trace.VerificationError, match="(?s)fp16.*emulated fp16 arithmetic"):
        d2trace.export(toy(Loud), tmp_path, format=format, precision="fp16")
