import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile

import d2trace
from d2trace.errors import InputError
from d2trace.formats import FORMATS
from d2trace.manifest import Manifest, TensorSpec
from d2trace.publish import checksums
from d2trace.runtime.bulk.files import FileIndex
from d2trace.runtime.bulk.run import predict
from d2trace.runtime.bulk.stream import Item, predict_each
from d2trace.runtime.images.reading import read_image
from tests.paths import ROOT

ARTIFACTS = ROOT / "tests/data/v1"
SHAPES = ROOT / "d2trace/demo/shapes.png"


def assert_same(found, expected):
    assert len(expected) and found.outputs.keys() == expected.outputs.keys()
    for name, values in expected.outputs.items():
        np.testing.assert_array_equal(found.outputs[name], values)


@pytest.mark.parametrize("name", ["graphmodule", "onnx", "openvino", "torchscript"])
def test_eight_threads_give_the_serial_results(name):
    predictor = d2trace.load(ARTIFACTS / name, threads=1, trust_code=True)
    images = [read_image(SHAPES)[3 * step :, 7 * step :] for step in range(8)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(predictor, images * 2))
    # TorchScript optimises during its first calls, which may change the last bits.
    for found, expected in zip(together, predictor.batch(images) * 2):
        assert len(found) == len(expected) > 0
        for key, values in expected.outputs.items():
            np.testing.assert_allclose(found.outputs[key], values, atol=1e-4)


def test_pickling_keeps_options_and_notices_another_model(tmp_path):
    folder = shutil.copytree(ARTIFACTS / "onnx", tmp_path / "out")
    scores = d2trace.load(folder)(SHAPES).scores
    predictor = d2trace.load(folder, threads=1, score_threshold=float(scores.mean()))
    data = pickle.dumps(predictor)
    assert len(predictor(SHAPES)) < len(scores)
    assert_same(pickle.loads(data)(SHAPES), predictor(SHAPES))
    shutil.copytree(ARTIFACTS / "graphmodule", folder, dirs_exist_ok=True)
    with pytest.raises(InputError, match="another model"):
        pickle.loads(data)


@pytest.mark.parametrize("format", ["torchscript", "aoti"])
def test_a_format_that_is_code_is_not_opened_unless_trusted(format, tmp_path, monkeypatch):
    (tmp_path / FORMATS[format].files[0]).touch()
    image = TensorSpec("image", "uint8", ["H", "W", 3])
    Manifest(format, [image], [], checksums=checksums(tmp_path)).write(tmp_path)
    opened = []
    monkeypatch.setattr(FORMATS[format], "open", lambda folder, *_: opened.append(folder))
    with pytest.raises(InputError, match="--trust-code"):
        d2trace.load(tmp_path)
    assert not opened
    pickle.loads(pickle.dumps(d2trace.load(tmp_path, trust_code=True)))
    assert len(opened) == 2


def test_damaged_and_missing_files_are_refused(tmp_path):
    model = shutil.copytree(ARTIFACTS / "onnx", tmp_path / "out") / "model.onnx"
    model.write_bytes(model.read_bytes()[:-1])
    with pytest.raises(InputError, match="model.onnx is damaged"):
        d2trace.load(model.parent)
    model.unlink()
    with pytest.raises(InputError, match="model.onnx is missing"):
        d2trace.load(model.parent)


def test_onnx_prediction_imports_neither_torch_nor_detectron2():
    code = (
        "import sys; from d2trace.cli.main import main\n"
        "assert main(['predict', *sys.argv[1:]]) == 0\n"
        "assert not {'torch', 'detectron2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, ARTIFACTS / "onnx", SHAPES], check=True, cwd=ROOT)


@pytest.fixture
def load_session(tmp_path, monkeypatch):
    """Loads an artifact whose graph is a given function."""

    def load(session, inputs=(), outputs=(), channels=3, **fields):
        (tmp_path / "graph").touch()
        inputs = [TensorSpec("image", "uint8", ["H", "W", channels]), *inputs]
        outputs = [TensorSpec("boxes", "float32", ["N", 4], "detection"), *outputs]
        if {"batch", "static"} & set(fields):
            outputs.append(TensorSpec("num_detections", "int64", [1]))
        Manifest("onnx", inputs, outputs, checksums=checksums(tmp_path), **fields).write(tmp_path)
        file_format = SimpleNamespace(
            files=("graph",), passes=(), is_code=False, open=lambda *_, **__: session
        )
        monkeypatch.setattr("d2trace.runtime.artifact.get_format", lambda _: file_format)
        return d2trace.load(tmp_path)

    return load


def grey(value, size=(4, 6)):
    return np.full((*size, 3), value, np.uint8)


def count_by_first_pixel(inputs):
    counts = inputs["image"][..., 0, 0, 0]
    return {"boxes": np.ones((*counts.shape, 9, 4)), "num_detections": counts.reshape(-1)}


def test_static_outputs_are_unpadded_and_other_sizes_refused(load_session):
    predictor = load_session(count_by_first_pixel, static=[4, 6])
    assert [len(predictor(grey(count))) for count in (0, 3)] == [0, 3]
    assert predictor(grey(3)).extras == {}
    with pytest.raises(InputError, match="6x4.*only 4x6"):
        predictor(grey(1, (6, 4)))


def test_batches_are_filled_by_size_and_come_back_in_order(load_session):
    shapes = []

    def session(inputs):
        shapes.append(inputs["image"].shape[:3])
        return count_by_first_pixel(inputs)

    predictor = load_session(session, batch=2)
    found = predictor.batch([grey(1), grey(2, (5, 5)), grey(3), grey(4)])
    assert [len(each) for each in found] == [1, 2, 3, 4]
    assert shapes == [(2, 4, 6), (2, 5, 5), (2, 4, 6)]
    assert len(predictor(grey(7))) == 7


def test_one_refused_image_does_not_spoil_its_batch(load_session):
    predictor = load_session(count_by_first_pixel, batch=2, static=[4, 6])
    images = [grey(1), grey(2), grey(3, (5, 5)), grey(4)]
    done = list(predict_each(predictor, (Item("a", pixels) for pixels in images)))
    assert [None if item.error else len(item.found) for item in done] == [1, 2, None, 4]


def test_a_runtime_failure_is_reported_for_its_image(load_session):
    def session(inputs):
        if not inputs["image"].any():
            raise RuntimeError("out of memory")
        return {"boxes": np.ones((2, 4))}

    failed, done = predict_each(load_session(session), [Item("a", grey(0)), Item("b", grey(2))])
    assert "out of memory" in str(failed.error) and len(done.found) == 2


def test_proposals(load_session):
    spec = TensorSpec("proposals", "float32", ["P", 4])
    predictor = load_session(lambda inputs: {"boxes": inputs["proposals"]}, [spec])
    assert predictor(grey(0), []).boxes.shape == (0, 4)
    for wrong in (None, [1, 2, 3, 4], [[5, 5, 2, 2]], [[0, 0, np.nan, 1]], "boxes"):
        with pytest.raises(InputError, match="proposals"):
            predictor(grey(0), wrong)
    items = [Item(name, grey(0)) for name in ("x/a.png", "y/a.png", "x/b.png")]
    index = FileIndex({"a.png": [[1, 2, 3, 4]]}, "proposals.json")
    listed, ambiguous, unlisted = predict_each(predictor, items, index)
    assert listed.found.boxes.tolist() == [[1, 2, 3, 4]]
    assert "both match" in str(ambiguous.error) and "not listed" in str(unlisted.error)


@pytest.mark.parametrize("channels", [1, 5])
def test_other_channels_and_whole_image_outputs(load_session, tmp_path, channels):
    def session(inputs):
        image = inputs["image"]
        own = {"colour": image[:, 0, 0], "light": image.max((1, 2, 3)), "pose.u": np.ones((2, 9))}
        return {**count_by_first_pixel(inputs), **own}

    specs = [TensorSpec("colour", "uint8", [2, channels]), TensorSpec("light", "uint8", [2])]
    specs.append(TensorSpec("pose.u", "float32", [2, 9], "detection"))
    load_session(session, outputs=specs, channels=channels, batch=2)
    colour = list(range(2, 2 + channels))
    pixels = np.full((channels, 40, 60), np.array(colour)[:, None, None], np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack")
    (record,) = predict(tmp_path, tmp_path / "a.tif", draw=tmp_path / "drawn").records
    assert record["image_extras"] == {"colour": colour, "light": colour[-1]}
    assert [entry["extras"] for entry in record["detections"]] == [{"pose.u": 1}] * 2
    assert read_image(tmp_path / "drawn/a.tif.png")[-1, -1].tolist() == (colour * 3)[:3]


def test_a_fixed_threshold_is_explained(load_session, tmp_path):
    load_session(count_by_first_pixel, thresholds={"fixed_score": 0.3})
    with pytest.raises(InputError, match="fixed it at 0.3"):
        d2trace.load(tmp_path, score_threshold=0.5)
