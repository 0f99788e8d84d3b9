"""Static graphs, recorded results, and devices that are simulated here."""

import json
import shutil
import subprocess
import sys
from itertools import product
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import d2trace
from d2trace.capture.detector.capture import capture
from d2trace.capture.graph.shape_rules import COMPILER_RULES
from d2trace.cli.main import main
from d2trace.formats.onnx.providers import CPU, check_in_use, providers_for
from d2trace.formats.passes.accelerators import varying_nodes
from d2trace.manifest import Manifest
from d2trace.models.scenes import resized
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.publish import checksums
from d2trace.runtime.images.reading import read_image
from d2trace.settings import ExportSettings
from d2trace.verify.judges.overlaps import box_iou
from d2trace.verify.recorded.file import read_record
from tests.families import build
from tests.parity import assert_same, discs
from tests.paths import ROOT
from tests.toy import toy

V1 = ROOT / "tests" / "data" / "v1"
SIZE = (240, 320)
# Those that our graphs use, of the operators that onnx-tensorrt lists for TensorRT 10.0.
TENSORRT = """Abs Add And Cast Ceil Clip Concat Constant ConstantOfShape Conv ConvTranspose CumSum
Div Equal Exp Expand Flatten Floor Gather GatherElements GatherND Gemm Greater GreaterOrEqual
Identity Less LessOrEqual MatMul Max MaxPool Min Mul Neg NonMaxSuppression Not Pad Range
ReduceMax ReduceMin ReduceSum Relu Reshape Resize RoiAlign Shape Sigmoid Slice Softmax Split Sqrt
Squeeze Sub TopK Transpose Unsqueeze Where"""
ALONE = """import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
runpy.run_path(sys.argv.pop(1), run_name="__main__")"""


@pytest.fixture(scope="module")
def demo():
    return d2trace.build_model("demo", overrides=["TEST.DETECTIONS_PER_IMAGE", "8"])


@pytest.fixture(scope="module")
def static(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("static")
    d2trace.export(demo, folder, format="onnx", static=SIZE, batch=2, sample_images=[DEMO_IMAGE])
    return folder


def test_no_shape_depends_on_data_but_between_an_nms_and_its_padding(static):
    model = onnx.shape_inference.infer_shapes(onnx.load(static / "model.onnx"), data_prop=True)
    graph, stored = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    assert {node.op_type for node in graph.node} <= set(TENSORRT.split())
    types = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
    varying = [
        node.op_type
        for node in graph.node
        if not (kind := types[node.output[0]]).HasField("shape")
        or not all(axis.HasField("dim_value") for axis in kind.shape.dim)
    ]
    assert sorted(varying) == sorted(["NonMaxSuppression", "Gather", "Concat"] * 4)
    assert [node.op_type for node in graph.node if "image" in node.input] == ["Cast"]
    ks = [onnx.numpy_helper.to_array(stored[n.input[1]]) for n in graph.node if n.op_type == "TopK"]
    assert 0 < max(ks) < 3840
    floats_only = [node for node in graph.node if node.op_type in ("Clip", "CumSum")]
    assert {types[node.input[0]].elem_type for node in floats_only} == {onnx.TensorProto.FLOAT}


def test_each_value_has_the_shape_that_the_tensorrt_provider_asks_for(static):
    assert_shapes_are_stated(static / "model.onnx")


def assert_shapes_are_stated(file):
    graph = onnx.load(file).graph
    types = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
    for name in (name for node in graph.node for name in node.output):
        assert types[name].HasField("shape"), name
        assert all(axis.WhichOneof("value") for axis in types[name].shape.dim), name


@pytest.mark.slow
def test_a_gpu_file_of_free_size_has_its_shapes_too(demo, tmp_path):
    d2trace.export(demo, tmp_path, format="onnx", target="gpu")
    assert_shapes_are_stated(tmp_path / "model.onnx")


def test_no_row_of_padding_passes_the_score_threshold_of_an_nms(static):
    """ONNX Runtime's CUDA kernel takes memory for the square of those that do."""
    model = onnx.load(static / "model.onnx")
    stored = {one.name: onnx.numpy_helper.to_array(one) for one in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type == "NonMaxSuppression"]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.input[1]) for node in nodes)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    images = np.stack([discs(*SIZE, 0), discs(*SIZE, 3)])
    scores = session.run([node.input[1] for node in nodes], {"image": images})
    passing = [one[one > stored[node.input[4]]] for node, one in zip(nodes, scores)]
    assert all((one > -1e20).all() for one in passing)
    empty, some = sorted(len(kept) for one, kept in zip(scores, passing) if one.size == 301)
    assert empty == 0 and 3 <= some < 100


def test_it_matches_eager_on_empty_ordinary_and_crowded_images(static, demo):
    crowded = np.concatenate([discs(80, 320, count) for count in (5, 4, 6)])
    images = [discs(*SIZE, 0), resized(read_image(DEMO_IMAGE)[::-1], SIZE), crowded]
    empty, ordinary, full = map(assert_same, [demo] * 3, images, d2trace.load(static).batch(images))
    assert (empty, full) == (0, 8) and 3 <= ordinary < 8
    session = onnxruntime.InferenceSession(static / "model.onnx")
    *outputs, counts = session.run(None, {"image": np.stack(images[:2])})
    assert counts.tolist() == [0, ordinary]
    assert not any(rows[0].any() or rows[1, ordinary:].any() for rows in outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["retinanet", "keypoint", "cascade", "c4", "lvis", "rpn", "fcos", "panoptic"]
)
def test_other_families_are_static_too(family, tmp_path):
    manifest = d2trace.export(build(family), tmp_path, format="torchscript", static=(96, 128))
    assert manifest.verification["detections"] >= 10
    assert any("depend on the data" in note for note in manifest.notes) == (family == "panoptic")
    assert any("5000" in note for note in manifest.notes) or family != "lvis"


def test_users_code_sees_no_padding_and_the_user_is_told(caplog):
    d2trace.trace(model := toy(), static=(40, 40))
    assert varying_nodes(capture(model, model.d2trace_info, ExportSettings(static=(40, 40))).graph)
    assert "as the model has code of its own" in caplog.text


def run_without(modules, *words):
    command = [sys.executable, "-c", ALONE, modules, *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_record_checks_a_file_without_torch_and_catches_two_percent(static, tmp_path):
    assert (static / "recorded.npz").stat().st_size < 2e6
    words = ["torch detectron2 onnx", "d2trace/__main__.py", "verify", "--recorded"]
    done = run_without(*words, static)
    assert done.returncode == 0 and "on cpu, by CPUExecutionProvider, in fp32" in done.stdout

    changed = shutil.copytree(static, tmp_path / "changed")
    model = onnx.load(changed / "model.onnx")
    name = [node for node in model.graph.node if node.op_type == "Conv"][20].input[1]
    (weight,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.02, name))
    onnx.save(model, changed / "model.onnx")
    manifest = json.loads((changed / "manifest.json").read_text())
    (changed / "manifest.json").write_text(
        json.dumps({**manifest, "checksums": checksums(changed)})
    )
    done = run_without(*words, changed)
    assert done.returncode == 1 and "does not find what detectron2 finds" in done.stderr


def test_the_device_check_needs_only_the_runtime(static):
    hidden = "detectron2 onnx pycocotools contourpy tabulate tqdm yaml safetensors tifffile"
    done = run_without(hidden, "tools/check_device.py", static, "--device", "cpu", "--rounds", "1")
    assert "240x320 in" in done.stdout and "1 of 1 artifacts passed" in done.stdout, done.stderr


def test_pictures_are_stored_only_on_request_and_old_artifacts_say_so(tmp_path, capsys):
    private = np.random.default_rng(0).integers(0, 256, (50, 60, 3), np.uint8)
    for asked in (False, True):
        d2trace.export(
            toy(), tmp_path, format="torchscript", sample_images=[private], record_samples=asked
        )
        with np.load(tmp_path / "recorded.npz") as stored:
            assert any(np.array_equal(one, private) for one in stored.values()) == asked
        assert d2trace.verify_artifact(tmp_path, recorded=True, trust_code=True)["detections"] > 4
        usual, *_ = read_record(tmp_path / "recorded.npz", Manifest.read(tmp_path))[0]
        assert usual.image.shape == (480, 640, 3) and len(usual.results[None]) > 4
    assert main(["verify", str(V1 / "onnx"), "--recorded"]) == 2
    assert "by an earlier d2trace" in capsys.readouterr().err


def test_rotated_overlaps_equal_detectron2s():
    from detectron2.structures import RotatedBoxes, pairwise_iou_rotated

    boxes = np.random.default_rng(0).uniform([0, 0, 5, 5, -180], [30, 30, 30, 30, 180], (30, 5))
    theirs = pairwise_iou_rotated(*[RotatedBoxes(torch.tensor(boxes).float())] * 2).numpy()
    assert 0.3 < (theirs > 0).mean() < 1
    np.testing.assert_allclose(box_iou(boxes, boxes), theirs, atol=1e-4)


def test_providers_are_named_and_the_cpu_never_stands_in_silently(caplog):
    cuda, tensorrt = "CUDAExecutionProvider", "TensorrtExecutionProvider"
    first, second, last = providers_for("tensorrt:1", [cuda, tensorrt])
    assert (first, last) == ((tensorrt, {"device_id": 1}), CPU)
    assert second[1] == {"device_id": 1, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
    with pytest.raises(d2trace.InputError, match="onnxruntime-directml"):
        d2trace.load(V1 / "onnx", device="directml")

    def check(started, *given_to):
        nodes = [SimpleNamespace(op_type="Conv")]
        parts = [SimpleNamespace(ep_name=name, get_nodes=lambda: nodes) for name in given_to]
        session = SimpleNamespace(get_providers=lambda: [started], disable_fallback=lambda: None)
        session.get_provider_graph_assignment_info = lambda: parts
        check_in_use(session, "cuda", cuda)

    with pytest.raises(d2trace.InputError, match="could not start"):
        check(CPU)
    with pytest.raises(d2trace.InputError, match="takes no part"):
        check(cuda, CPU)
    check(cuda, cuda, CPU)
    assert "leaves 1 layers to the CPU" in caplog.text


def test_a_torch_device_autocast_and_openvinos_auto():
    expected = d2trace.load(V1 / "onnx")(DEMO_IMAGE).boxes
    with torch.autocast("cpu"):
        found = d2trace.load(V1 / "torchscript", device=torch.device("cpu"), trust_code=True)(
            DEMO_IMAGE
        )
    for boxes in (found.boxes, d2trace.load(V1 / "openvino", device="AUTO:CPU")(DEMO_IMAGE).boxes):
        assert len(boxes) > 2
        np.testing.assert_allclose(boxes, expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("static", [SIZE, None])
def test_an_aoti_package_verifies_and_takes_a_threshold(static, demo, tmp_path):
    if static is None and torch.__version__ < "2.11":
        with pytest.raises(d2trace.TraceError, match="--static"):
            d2trace.export(demo, tmp_path, format="aoti")
        return
    report = d2trace.export(demo, tmp_path, format="aoti", static=static).verification
    assert report["detections"] > 10 and 1 in [one.get("threshold") for one in report["images"]]
    # In a process that has compiled nothing.
    command = [sys.executable, "-m", "d2trace", "verify", tmp_path, "--recorded", "--trust-code"]
    subprocess.run(command, check=True)


@pytest.mark.parametrize(
    "layouts", list(product([torch.contiguous_format, torch.channels_last], repeat=2))
)
@pytest.mark.parametrize("side", [1, 3])
def test_the_compiler_is_told_the_layout_that_a_convolution_gives(layouts, side):
    given = torch.ones(2, 4, 9, 7), torch.ones(6, 4, side, side)
    x, weight = (one.clone(memory_format=layout) for one, layout in zip(given, layouts))
    call = x, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    assert COMPILER_RULES["aten::convolution"](*call).stride() == torch.convolution(*call).stride()
