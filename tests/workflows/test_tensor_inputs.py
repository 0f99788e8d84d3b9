import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import d2trace
from d2trace.capture.detector import adapter
from d2trace.cli.main import main
from d2trace.evaluation.adapter import ArtifactModel
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.serving.protocol import datatype
from d2trace.serving.triton import write_triton_repository
from d2trace.verify.detector.reference import Reference
from tests.capture.own_code.models import spots
from tests.models import tensor_models as models
from tests.models.tensor_models import small, values, words
from tests.serving.test_server import post, running

URL = "/v2/models/model"
IMAGE = spots(20)  # 48 x 64, and 64 x 85 for the model
EXAMPLES = {"depth": values(30, 40), "words": words(3)}
GIVEN = {"depth": values(64, 85, seed=1), "words": words(9, seed=1)}


def assert_as_eager(found, model, inputs, image=IMAGE):
    wanted = Reference(model)(image, inputs=inputs)
    assert len(found) == len(wanted) > 0
    assert np.array_equal(found.classes, wanted.classes)
    assert np.allclose(found.scores, wanted.scores, atol=1e-4)


def infer(address, **arrays):
    tensors = [
        {"name": name, "datatype": datatype(one.dtype), "shape": one.shape}
        | {"data": one.ravel().tolist()}
        for name, one in arrays.items()
    ]
    return post(address, f"{URL}/infer", json.dumps({"inputs": tensors}))[1]


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder, inputs = tmp_path_factory.mktemp("tensors"), EXAMPLES | {"task": "all"}
    d2trace.export(small(models.FusedWords), folder, format="onnx", inputs=inputs)
    return folder


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    for count in (20, 21, 22):
        Image.fromarray(spots(count)).save(f"images/{count}.png")
    for name, array in GIVEN.items():
        np.save(name, array)
    return ["--input", "depth=depth.npy", "--input", "words=words.npy"]


def test_a_call_brings_other_values_and_lengths(artifact):
    found = d2trace.load(artifact)(IMAGE, inputs=GIVEN | {"task": "all"})
    assert_as_eager(found, small(models.FusedWords), GIVEN)
    assert found.classes.max() >= 3 and found[0].class_name is None
    loaded = pickle.loads(pickle.dumps(d2trace.load(artifact, inputs={"words": GIVEN["words"]})))
    for depth in (torch.from_numpy(GIVEN["depth"]), GIVEN["depth"].tolist()):
        assert np.array_equal(loaded(IMAGE, inputs={"depth": depth}).scores, found.scores)


def test_verification_tries_other_values_and_lengths_and_records_them(artifact):
    cases = [case["name"] for case in d2trace.load(artifact).manifest.verification["images"]]
    assert cases[-4:] == [
        *("other values of depth", "other values of words"),
        *("words_0 of length 1", "words_0 of length 6"),
    ]
    assert d2trace.verify_artifact(artifact, recorded=True)["detections"] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"depth": None}, "needs the input 'depth'"),
        ({"dept": 1}, "no input 'dept'\n.*depth, words"),
        ({"task": "few"}, "'task' was fixed at export"),
        ({"words": words(3).astype("float64")}, "'words' must be float32"),
        ({"words": words(3)[None]}, r"'words' must be float32 of \[words_0, 4\]"),
        ({"words": values(3, 5)}, r"is float32 of \[3, 5\]"),
        ({"words": words(0)}, "'words' has the length 0"),
        ({"words": words(3) * np.nan}, "'words' holds NaN"),
        ({"depth": values(48, 64)}, r"'depth' has the shape \(48, 64\).*needs \(64, 85\)"),
    ],
)
def test_a_wrong_input_is_named(artifact, change, message):
    inputs = {name: one for name, one in (GIVEN | change).items() if one is not None}
    with pytest.raises(d2trace.InputError, match=message):
        d2trace.load(artifact)(IMAGE, inputs=inputs)


def test_the_file_itself_checks_a_map_against_the_image(artifact):
    with pytest.raises(Exception, match="axis 1 of depth must have the length resized_width"):
        d2trace.load(artifact)._session({"image": IMAGE, **GIVEN, "depth": values(64, 90)})


def test_the_server_takes_them_in_a_request_or_at_its_start(artifact, tmp_path):
    np.save(file := tmp_path / "words.npy", words(2))
    predictor, depth = d2trace.load(artifact, inputs={"words": file}), {"depth": GIVEN["depth"]}
    with running("--workers", "1", "--input", f"words={file}", artifact=artifact) as (_, address):
        shapes = {one["name"]: one["shape"] for one in post(address, URL, None)[1]["inputs"]}
        assert shapes == {"image": [-1, -1, 3], "depth": [-1, -1], "words": [-1, 4]}
        for inputs in (GIVEN, depth):
            scores = infer(address, image=IMAGE, **inputs)["outputs"][1]["data"]
            assert np.allclose(scores, predictor(IMAGE, inputs=inputs).scores)
        assert "no input named depth" in infer(address, image=IMAGE)["error"]
        assert "needs depth:" in post(address, "/predict", b"")[1]["error"]
    configuration = (write_triton_repository(artifact, tmp_path) / "config.pbtxt").read_text()
    assert 'input { name: "words" data_type: TYPE_FP32 dims: [-1, 4] }' in configuration


def test_predict_takes_one_value_for_all_images_and_resumes_only_with_it(artifact, files, capsys):
    command = ["predict", str(artifact), "images", "--json", "out.jsonl"]
    assert main(command) == 2 and "--input depth=FILE.npy" in capsys.readouterr().err
    assert main([*command, *files, "--tile", "32"]) == 2
    assert "cannot be cut into tiles" in capsys.readouterr().err
    assert main([*command, *files]) == 0
    with open("out.jsonl") as file:
        scores = [one["score"] for one in json.loads(file.readline())["detections"]]
    assert np.allclose(scores, d2trace.load(artifact)(IMAGE, inputs=GIVEN).scores, atol=1e-3)
    np.save("words", words(4))
    main([*command, *files])
    assert "by an earlier run" not in capsys.readouterr().err


def test_a_test_loader_brings_them(artifact, files):
    entry = {"file_name": "images/20.png", "height": 48, "width": 64, **GIVEN}
    (result,) = ArtifactModel(predictor := d2trace.load(artifact))([entry])
    assert np.allclose(result["instances"].scores, predictor(IMAGE, inputs=GIVEN).scores)


def test_tune_and_calibration_do_not_fall_back_on_the_example(files):
    model, inputs = small(models.Prior), {"prior": values(3)}
    with pytest.raises(d2trace.InputError, match="takes the tensor 'prior'"):
        d2trace.tune(model, "out", images="images", inputs=inputs)
    with pytest.raises(d2trace.InputError, match="calibrated on images alone.*'prior'"):
        d2trace.export(
            model, "out", format="onnx", precision="int8", calibrate="images", inputs=inputs
        )


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        (models.HeldWords, "model.words"),
        pytest.param(models.SharedWords, "model.stages.0.words", marks=pytest.mark.slow),
    ],
)
def test_a_tensor_of_the_model_becomes_an_input_and_the_model_keeps_its_own(kind, key):
    model, given = small(kind), words(7, seed=2).T.copy()
    module = d2trace.trace(model, inputs={key: words(3).T})
    assert torch.equal(model.stages[1].words, torch.eye(4)[:, :3])
    found = module(torch.from_numpy(IMAGE), torch.from_numpy(given))
    for stage in model.stages:
        stage.words = torch.from_numpy(given)
    wanted = Reference(model)(IMAGE)
    assert np.array_equal(found["classes"], wanted.classes) and wanted.classes.max() >= 3
    assert np.allclose(found["scores"], wanted.scores, atol=1e-5)


@pytest.mark.slow
def test_an_input_that_is_not_read_or_changes_nothing_is_refused(tmp_path):
    with pytest.raises(d2trace.InputError, match="never reads.*\n.*write model.words"):
        d2trace.trace(small(models.HeldWords), inputs={"words": words(3).T})
    with pytest.raises(d2trace.VerificationError, match="'prior' change none"):
        d2trace.export(small(models.Idle), tmp_path, inputs={"prior": values(3)})


@pytest.mark.slow
def test_a_graph_that_holds_the_example_fails_verification(tmp_path, monkeypatch):
    freed = adapter.freed
    monkeypatch.setattr(adapter, "freed", lambda *arguments: freed(*arguments) * 0 + 1)
    with pytest.raises(d2trace.VerificationError, match="on other values of prior"):
        d2trace.export(small(models.Prior), tmp_path, inputs={"prior": np.ones(3, "f")})


@pytest.mark.slow
def test_an_axis_that_cannot_be_traced_as_free_is_fixed_and_checked(tmp_path):
    manifest = d2trace.export(small(models.WordByWord), tmp_path, inputs={"words": words(5)})
    assert "any length of words_0" in manifest.notes[1]
    with pytest.raises(d2trace.InputError, match=r"must be float32 of \[5, 4\]"):
        d2trace.load(tmp_path)(IMAGE, inputs={"words": words(6)})


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"format": "graphmodule"},
        {"format": "torchscript"},
        {"format": "openvino"},
        {"format": "onnx", "batch": 2},
        {"format": "onnx", "static": (48, 64)},
    ],
    ids=str,
)
def test_every_format_takes_them(tmp_path, options):
    model, inputs = small(models.FusedWords), GIVEN | {"words": words(9)}
    d2trace.export(model, tmp_path / "out", inputs=inputs, report=tmp_path / "a.html", **options)
    predictor = d2trace.load(tmp_path / "out", trust_code=True)
    assert_as_eager(predictor(IMAGE, inputs=GIVEN), model, GIVEN)
    assert_as_eager(predictor.batch([IMAGE, spots(9)], inputs=GIVEN)[1], model, GIVEN, spots(9))


@pytest.mark.slow
def test_scalars_and_truths_are_inputs_too_and_stay_as_they_were(tmp_path):
    model, given = small(models.Switched), {"wanted": np.arange(3) != 1, "times": np.array(3)}
    examples = {"wanted": np.ones(3, bool), "times": np.array(1)}
    d2trace.export(model, tmp_path, format="onnx", inputs=examples)
    found = d2trace.load(tmp_path)(IMAGE, inputs=given)
    assert given["times"] == 3
    assert_as_eager(found, model, given)
    with running("--workers", "1", artifact=tmp_path) as (_, address):
        answer = infer(address, image=IMAGE, **given)
    assert np.allclose(answer["outputs"][1]["data"], found.scores)


class Halving(nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, image, depth, words):
        return self.detector(image, depth / 2, words)


@pytest.mark.slow
def test_a_module_converts_with_its_inputs(tmp_path):
    model = small(models.FusedWords)
    d2trace.export(model, tmp_path / "graph", inputs=EXAMPLES)
    d2trace.convert(tmp_path / "graph", tmp_path / "onnx", format="onnx")
    assert_as_eager(d2trace.load(tmp_path / "onnx")(IMAGE, inputs=GIVEN), model, GIVEN)
    assert d2trace.verify_artifact(tmp_path / "onnx", recorded=True)["detections"] > 0
    d2trace.convert(Halving(d2trace.load_module(tmp_path / "graph")), tmp_path / "half")
    found = d2trace.load(tmp_path / "half")(IMAGE, inputs=GIVEN)
    assert_as_eager(found, model, GIVEN | {"depth": GIVEN["depth"] / 2})


PROJECT = """
import torch
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN

@META_ARCH_REGISTRY.register()
class Shaded(GeneralizedRCNN):
    def preprocess_image(self, inputs):
        shaded = [{"image": one["image"] * (0.8 + one["shade"] / 5)} for one in inputs]
        return super().preprocess_image(shaded)
"""


@pytest.mark.slow
def test_the_commands_need_no_example_after_the_export_even_with_random_weights(files, capsys):
    with open("shaded.py", "w") as file:
        file.write(PROJECT)
    own = ["--import", "shaded.py"]
    model = ["--config", "demo", "--random-weights", *own, "--input", "shade=depth.npy"]
    model += ["MODEL.META_ARCHITECTURE", "Shaded"]
    assert main(["trace", "--format", "onnx", "--output", "out", *model]) == 0
    assert "--input shade=FILE.npy" in capsys.readouterr().out
    assert main(["verify", "out", *own]) == 0
    assert main(["bench", "out", "--rounds", "1", "--threads", "1", *own]) == 0
    assert main(["inspect", *model]) == 0
    assert main(["trace", "--part", "backbone", "--standalone", "--output", "part", *model]) == 0


@pytest.mark.slow
def test_a_parameter_of_a_stock_model_is_a_vocabulary(files):
    model = d2trace.build_model("demo")
    layer = model.roi_heads.box_predictor.cls_score
    own = {f"model.cls_score.{name}": one for name, one in layer.named_parameters()}
    manifest = d2trace.export(model, "out", format="onnx", inputs=own)
    assert manifest.inputs[1].kind == "vocabulary" and not manifest.labels.class_names
    usual = d2trace.load("out", inputs=own)(DEMO_IMAGE)
    swapped = {name: one[[1, 0, *range(2, len(one))]] for name, one in own.items()}
    found = d2trace.load("out")(DEMO_IMAGE, inputs=swapped)
    assert found.classes[0] == {0: 1, 1: 0}[usual.classes[0]]

    image, (height, width) = str(DEMO_IMAGE), usual.image_size
    objects = [
        {"id": n + 1, "image_id": 1, "category_id": one.class_index + 1, "iscrowd": 0, "area": 99}
        | {"bbox": [*one.box[:2].tolist(), *(one.box[2:] - one.box[:2]).tolist()]}
        for n, one in enumerate(usual[usual.scores > 0.5])
    ]
    categories = [{"id": n, "name": str(n)} for n in range(1, len(layer.bias))]
    pictures = [{"id": 1, "file_name": image, "height": height, "width": width}]
    with open("truth.json", "w") as file:
        json.dump({"images": pictures, "annotations": objects, "categories": categories}, file)
    where = "out", "truth.json", DEMO_IMAGE.parent
    ids = [one["id"] for one in categories]
    with pytest.raises(d2trace.InputError, match="needs the input 'model.cls_score.weight'"):
        d2trace.evaluate(*where, category_ids=ids)
    scores = d2trace.evaluate(*where, category_ids=ids, config="demo", inputs=swapped)
    assert scores["eager"]["bbox"]["AP"] == pytest.approx(scores["artifact"]["bbox"]["AP"])
    assert scores["eager"]["bbox"]["AP"] < 70
    assert d2trace.evaluate(*where, category_ids=ids, inputs=own)["artifact"]["bbox"]["AP"] > 99
