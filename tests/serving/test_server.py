"""The real command on a loopback port, with NVIDIA's client."""

import base64
import gzip
import http.client
import io
import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest
import tifffile
import tritonclient.http as triton
from PIL import Image

import d2trace
from d2trace.cli.main import main
from d2trace.manifest import TensorSpec
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.runtime.images.reading import read_image
from d2trace.serving.triton import _tensor
from tests.paths import ROOT

V1 = ROOT / "tests" / "data" / "v1"
PICTURE = DEMO_IMAGE.read_bytes()
WITHOUT_TORCH = """import sys; sys.modules.update(torch=None, detectron2=None)
from d2trace.cli.main import main; sys.exit(main())"""


@contextmanager
def running(*words, program=WITHOUT_TORCH):
    command = [sys.executable, "-c", program, "serve", V1 / "onnx", "--port", "0", *words]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("serving on"))
            yield process, line.split("//")[1].strip()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def address():
    limits = ["--max-megabytes", "3", "--max-megapixels", "1", "--workers", "2", "--max-queue", "0"]
    with running(*limits, "--pixel-range", "0,4096") as (_, address):
        assert address.startswith("127.0.0.1:")
        yield address


@pytest.fixture(scope="module")
def found():
    return d2trace.load(V1 / "onnx", threads=1)(DEMO_IMAGE)


def post(address, path, body, headers=None):
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request(
            "POST" if body or headers or body == b"" else "GET", path, body, headers or {}
        )
        answer = connection.getresponse()
        return answer.status, json.loads(answer.read())


def test_predict_gives_the_record(address, found):
    status, record = post(address, "/predict", PICTURE)
    assert status == 200 and len(record["detections"]) == len(found) > 2
    np.testing.assert_allclose([one["box"] for one in record["detections"]], found.boxes, atol=0.01)
    cut = found.scores[1:3].mean()
    assert len(post(address, f"/predict?score_threshold={cut}", PICTURE)[1]["detections"]) == 2


def test_a_server_keeps_the_classes_and_thresholds_that_it_was_started_with(found):
    with running("--classes", "circle,square", "--score-threshold", "square=1") as (_, address):
        scores = [one["score"] for one in post(address, "/predict", PICTURE)[1]["detections"]]
    assert scores and scores == pytest.approx(found.scores[found.classes == 0].tolist(), abs=1e-4)


FORM = {"Content-Type": "multipart/form-data; boundary=edge"}


def form(*files, **fields):
    parts = [(b'"photo"; filename="a.png"', file) for file in files]
    parts += [(b'"%b"' % name.encode(), str(text).encode()) for name, text in fields.items()]
    part = b"--edge\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"
    return b"".join(part % one for one in parts) + b"--edge--\r\n"


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_what_people_try_first(address, found):
    assert "POST /predict" in post(address, "/", None)[1]["routes"]
    assert post(address, "/health", None)[0] == 200
    assert post(address, "/predict", form(PICTURE), FORM) == post(address, "/predict", PICTURE)
    fewer = form(PICTURE, score_threshold=found.scores[1:3].mean())
    assert len(post(address, "/predict", fewer, FORM)[1]["detections"]) == 2


def test_deep_pixels_are_scaled_by_the_servers_range(address):
    tifffile.imwrite(deep := io.BytesIO(), read_image(DEMO_IMAGE).astype(np.uint16) * 16)
    assert post(address, "/predict", deep.getvalue()) == post(address, "/predict", PICTURE)


def test_an_image_over_a_workers_share_is_answered(address, found):
    status, record = post(
        address, "/predict", png(read_image(DEMO_IMAGE).repeat(2, 0).repeat(2, 1))
    )
    assert (status, record["width"], len(record["detections"])) == (200, 960, len(found))


@pytest.mark.parametrize("how", ["binary", "json", "file", "base64", "gzip", "deflate"])
def test_tritonclient_gets_what_python_gets(address, found, how):
    # The second is longer than any other text in a request may be.
    file = {"file": PICTURE, "base64": base64.b64encode(PICTURE + bytes(10**6))}.get(how)
    image = np.array([file], object) if file else read_image(DEMO_IMAGE)
    given = triton.InferInput("image", image.shape, "BYTES" if file else "UINT8")
    given.set_data_from_numpy(image, binary_data=how not in ("json", "base64"))
    packed = {"request_compression_algorithm": how} if how in ("gzip", "deflate") else {}
    wanted = [triton.InferRequestedOutput(name, False) for name in found.outputs] * (how == "json")
    with triton.InferenceServerClient(address) as client:
        assert client.is_server_ready() and client.is_model_ready("model")
        assert not client.is_model_ready("other")
        described = client.get_model_metadata("model")
        result = client.infer("model", [given], outputs=wanted or None, request_id="7", **packed)
    assert described["platform"] == "onnx_onnxv1"
    assert described["inputs"] == [{"name": "image", "datatype": "UINT8", "shape": [-1, -1, 3]}]
    assert [one["name"] for one in described["outputs"]] == list(found.outputs)
    assert result.get_response()["id"] == "7"
    for name, values in found.outputs.items():
        assert result.as_numpy(name).dtype == values.dtype
        np.testing.assert_allclose(result.as_numpy(name), values, atol=1e-3)


def tensor(**changes):
    entry = {"name": "image", "datatype": "UINT8", "shape": [1, 1, 3], "data": [1, 2, 3]}
    return json.dumps({"inputs": [{**entry, **changes}]}).encode()


def large():
    Image.new("L", (2000, 2000)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


INFER = "/v2/models/model/infer"
GZIP = {"Content-Encoding": "gzip"}


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "words"),
    [
        ("/predict", b"", {}, 400, "not an image"),
        ("/predict", PICTURE[:500], {}, 400, "damaged"),
        ("/predict", bytes(DEMO_IMAGE), {}, 400, "not an image"),
        ("/predict", large(), {}, 413, "1 megapixels"),
        ("/predict", None, {"Content-Length": "4000000"}, 413, "3 MB"),
        ("/predict", PICTURE, {"Content-Type": "multipart/form-data"}, 400, "boundary"),
        ("/predict", PICTURE, FORM, 400, "cannot read the form"),
        ("/predict", form(file="a.png"), FORM, 400, "-F file=@IMAGE"),
        ("/predict", form(PICTURE, PICTURE), FORM, 400, "one image"),
        ("/predict", form(PICTURE, score_threshold="0,7"), FORM, 400, "'0,7'"),
        ("/predict", None, {}, 405, "GET / lists"),
        ("/predict?score_threshold=high", PICTURE, {}, 400, "score_threshold"),
        ("/predict?score_threshold=nan", PICTURE, {}, 400, "from 0.5 to 1"),
        ("/v2/models/other/infer", tensor(), {}, 404, "'model'"),
        ("/predict", gzip.compress(bytes(4 * 10**6)), GZIP, 413, "3 MB"),
        ("/predict", gzip.compress(tensor())[:-9], GZIP, 400, "cut off"),
        ("/predict", gzip.compress(tensor()) * 2, GZIP, 400, "after its end"),
        ("/predict", tensor(), GZIP, 400, "cannot unpack"),
        ("/predict", tensor(), {"Content-Encoding": "br"}, 415, "gzip"),
        (INFER, tensor(data=["3"], shape=[1]), {}, 400, "not UINT8"),
        (INFER, tensor(datatype="BYTES", data=["abcde"]), {}, 400, "base64"),
        (INFER, b"[1]", {}, 400, "not an inference request"),
        (INFER, tensor(), {"Inference-Header-Content-Length": "9999"}, 400, "9999"),
        (INFER, tensor(data=[1, 2, 300]), {}, 400, "not UINT8"),
        (INFER, tensor(data=[1, 2, 2.5]), {}, 400, "not UINT8"),
        (INFER, tensor(data=[1, 2, "3"]), {}, 400, "not UINT8"),
        (INFER, tensor(data=[{}] * 300_000), {}, 413, "besides its numbers"),
        (INFER, tensor(shape=[3]), {}, 400, "HxWx3"),
        (INFER, tensor(shape=[10**6, 10**6, 3]), {}, 400, "3 values"),
        (INFER, tensor(datatype="BYTES", data=[str(DEMO_IMAGE)]), {}, 400, "binary data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(address, path, body, headers, status, words):
    got, answer = post(address, path, body, headers)
    assert got == status and words in answer["error"]


def stalled(address, sent):
    host, port = address.split(":")
    (client := socket.create_connection((host, int(port)), timeout=60)).sendall(sent)
    return client


HEAD = b"POST /predict HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n" % len(PICTURE)


def test_stalled_uploads_hold_up_no_other(address):
    with ExitStack() as clients:
        for _ in range(10):
            clients.enter_context(stalled(address, HEAD + PICTURE[:100]))
        assert [post(address, "/predict", PICTURE)[0] for _ in range(3)] == [200] * 3


def test_sigterm_lets_a_request_finish_and_does_not_wait_for_a_stalled_one(found):
    with running("--workers", "1") as (process, address), stalled(address, HEAD):
        slow = http.client.HTTPConnection(address, timeout=60)
        slow.request("POST", "/predict", PICTURE[:100], {"Content-Length": str(len(PICTURE))})
        assert post(address, "/predict", PICTURE)[0] == 200  # so the others have come in
        process.send_signal(signal.SIGTERM)
        time.sleep(0.5)  # so that the signal comes first; the test does not depend on it
        slow.send(PICTURE[100:])
        assert len(json.loads(slow.getresponse().read())["detections"]) == len(found)
        assert process.wait(50) in (0, -signal.SIGTERM)


IMPATIENT = """import sys, d2trace; from d2trace.serving.limits import Limits
d2trace.serve(sys.argv[2], port=0, workers=1, limits=Limits(upload_seconds=0.5))"""


def test_a_silent_client_is_dropped():
    with running(program=IMPATIENT) as (_, address), ExitStack() as clients:
        silent, in_head, in_body = (
            clients.enter_context(stalled(address, sent)) for sent in (b"", HEAD[:20], HEAD)
        )
        assert in_body.recv(12) == b"HTTP/1.1 408"
        assert silent.recv(1) == in_head.recv(1) == b""


@pytest.mark.slow
def test_the_largest_requests_stay_under_a_gigabyte():
    subprocess.run([sys.executable, ROOT / "tools/serve_memory.py"], check=True)


def test_the_triton_repository_follows_tritons_schema(tmp_path, capsys):
    from google.protobuf import text_format
    from tritonclient.grpc import model_config_pb2 as schema

    assert main(["triton", str(V1 / "onnx"), str(tmp_path), "--name", "shapes"]) == 0
    config = text_format.Parse((tmp_path / "shapes/config.pbtxt").read_text(), schema.ModelConfig())
    assert (config.name, config.backend, config.max_batch_size) == ("shapes", "onnxruntime", 0)
    assert (config.input[0].data_type, config.input[0].dims) == (schema.TYPE_UINT8, [-1, -1, 3])
    assert [(one.name, one.dims) for one in config.output][-1] == ("mask_probs", [-1, 28, 28])
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert cuda.name == "cuda"
    assert dict(cuda.parameters) == {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
    assert config.parameters["cudnn_conv_algo_search"].string_value == "1"
    scalar = text_format.Parse(
        _tensor("output", TensorSpec("count", "int64", [])), schema.ModelConfig()
    )
    assert scalar.output[0].dims == [1] and not scalar.output[0].HasField("reshape")
    assert (tmp_path / "shapes/1/model.onnx").read_bytes() == (V1 / "onnx/model.onnx").read_bytes()
    assert main(["triton", str(V1 / "onnx"), str(tmp_path), "--name", "shapes"]) == 2
    assert main(["triton", str(V1 / "torchscript"), str(tmp_path)]) == 2
    assert "--format onnx" in capsys.readouterr().err
