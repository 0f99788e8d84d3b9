"""What every format promises, on trained models."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import d2trace
from d2trace.formats import get_format, uncompiled_formats
from d2trace.manifest import Labels
from d2trace.models.scenes import resized
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.detections import Detections
from d2trace.runtime.images.reading import read_image
from tests.parity import assert_same, discs
from tests.paths import DATA

# Each runs a model file as its runtime's own documentation would, with our imports made to fail.
STOCK_RUNTIMES = {
    "graphmodule": "import torch, torchvision; m = torch.export.load('model.pt2').module()\n"
    "run = lambda x: {k: v.numpy() for k, v in m(torch.from_numpy(x)).items()}",
    "torchscript": "import torch, torchvision; m = torch.jit.load('model.ts')\n"
    "torch._C._set_graph_executor_optimize(False)\n"
    "run = lambda x: {k: v.numpy() for k, v in m(torch.from_numpy(x)).items()}",
    "onnx": "sys.modules['torch'] = sys.modules['onnx'] = None\n"
    "import onnxruntime; s = onnxruntime.InferenceSession('model.onnx')\n"
    "run = lambda x: dict(zip([o.name for o in s.get_outputs()], s.run(None, {'image': x})))",
    "openvino": "sys.modules['torch'] = None\n"
    "import openvino; m = openvino.Core().compile_model('model.xml', 'CPU')\n"
    "names = ['boxes', 'scores', 'classes', 'mask_probs']\n"
    "run = lambda x: (lambda r: {n: r[n] for n in names})(m(x))",
}
CLIENT = """
import sys, numpy as np
sys.modules['detectron2'] = sys.modules['d2trace'] = None
{}
for name, image in np.load(sys.argv[1] + '/images.npz').items():
    np.savez(sys.argv[1] + '/' + name, **run(image))
"""


@pytest.fixture(scope="module")
def demo():
    return d2trace.build_model("demo")


@pytest.fixture(scope="module", params=uncompiled_formats())
def artifact(request, demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    manifest = d2trace.export(demo, folder, format=request.param, sample_images=[DEMO_IMAGE])
    return folder, manifest


def test_no_file_names_a_folder_of_this_machine(artifact):
    folder, manifest = artifact
    private = [bytes(one) + b"/" for one in (folder.parent, DATA.parents[1], Path(sys.prefix))]
    for file in (folder / name for name in ("manifest.json", *manifest.checksums)):
        content = file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                content += b"".join(map(archive.read, archive.namelist()))
        assert content and not [one for one in private if one in content], file.name


def test_stock_runtime_alone_gives_eagers_detections(artifact, demo, tmp_path):
    folder, manifest = artifact
    shapes = read_image(DEMO_IMAGE)
    images = {
        "many": shapes,
        "none": np.zeros((480, 640, 3), np.uint8),
        "one": discs(200, 201, 1),
        "many_again": shapes,
        "tiny": discs(32, 32, 1),
        "huge": resized(shapes, (4000, 6000)),
        "one_pixel": np.zeros((1, 1, 3), np.uint8),
        "thin": np.zeros((1, 900, 3), np.uint8),
    }
    np.savez(tmp_path / "images", **images)
    script = CLIENT.format(STOCK_RUNTIMES[manifest.format])
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=folder, check=True)
    counts = {}
    for name, image in images.items():
        outputs = dict(np.load(tmp_path / f"{name}.npz"))
        counts[name] = assert_same(demo, image, Detections(image.shape[:2], outputs))
    assert (counts["none"], counts["one"], counts["tiny"]) == (0, 1, 1)
    assert counts["many"] == counts["many_again"] >= 3 and counts["huge"] >= 3


def test_manifest_and_loader(artifact, demo):
    folder, manifest = artifact
    assert set(manifest.checksums) == {*get_format(manifest.format).files, "recorded.npz"}
    assert manifest.verification["detections"] > 10
    assert 0 in [image["detections"] for image in manifest.verification["images"]]
    assert "detectron2." not in (folder / "manifest.json").read_text()
    predictor = d2trace.load(folder, threads=1, trust_code=True)
    found = predictor(DEMO_IMAGE)
    assert [(s.name, s.dtype) for s in manifest.outputs] == [
        (name, str(value.dtype)) for name, value in found.outputs.items()
    ]
    cut = float(found.scores[1:3].mean())
    assert len(d2trace.load(folder, score_threshold=cut, trust_code=True)(DEMO_IMAGE)) == 2
    assert len(predictor(DEMO_IMAGE)) == len(found) > 2
    with pytest.raises(d2trace.InputError, match="cuda:99"):
        d2trace.load(folder, device="cuda:99", trust_code=True)


def test_opencv_runs_the_onnx_file(artifact, demo):
    folder, manifest = artifact
    if manifest.format != "onnx":
        pytest.skip("for ONNX alone")
    network = pytest.importorskip("cv2", minversion="5").dnn.readNetFromONNX(folder / "model.onnx")
    network.setInput(image := read_image(DEMO_IMAGE))
    names = [spec.name for spec in manifest.outputs]
    found = Detections(image.shape[:2], dict(zip(names, network.forward(names))))
    assert assert_same(demo, image, found) >= 3


def test_the_file_names_no_device_and_no_local_path(artifact):
    folder, manifest = artifact
    content = (folder / get_format(manifest.format).files[0]).read_bytes()
    assert str(Path(d2trace.__file__).parent).encode() not in content
    assert b'"as_device"' not in content
    if manifest.format == "onnx":
        import onnx

        model = onnx.load_from_string(content)
        onnx.checker.check_model(model, full_check=True)
        assert {node.domain for node in model.graph.node} == {""}
        notes = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
        assert notes["class_names"] == manifest.labels.class_names != Labels().class_names


@pytest.mark.parametrize("format", uncompiled_formats())
def test_version_1_artifacts_still_open(format, demo):
    image = read_image(DEMO_IMAGE)
    assert assert_same(demo, image, d2trace.load(DATA / "v1" / format, trust_code=True)(image)) >= 3


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_loading_imports_neither_torch_nor_detectron2(format):
    script = (
        f"import sys, d2trace; assert len(d2trace.load({str(DATA / 'v1' / format)!r})"
        f"({str(DEMO_IMAGE)!r}).masks); assert not {{'torch', 'detectron2'}} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=DATA.parents[1])


@pytest.mark.slow
@pytest.mark.parametrize("format", uncompiled_formats())
def test_trained_keypoints_and_panoptic_maps(format, tmp_path):
    name = DATA / "panoptic_keypoints"
    model = d2trace.build_model(
        f"{name}.yaml", f"{name}.safetensors", ["TEST.DETECTIONS_PER_IMAGE", "12"]
    )
    d2trace.export(model, tmp_path, format=format, sample_images=[DEMO_IMAGE])
    predictor, counts = d2trace.load(tmp_path, trust_code=True), []
    for image in (discs(200, 330, 0), discs(200, 201, 1), read_image(DEMO_IMAGE)):
        counts.append(assert_same(model, image, found := predictor(image)))
    assert counts[:2] == [0, 1] and counts[2] >= 3
    assert found.keypoints.shape[0] == counts[2]
    assert {segment["isthing"] for segment in found.segments} == {True, False}
