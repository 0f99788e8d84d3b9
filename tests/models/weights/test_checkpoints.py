import argparse
import os
import pickle
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from safetensors.torch import load_file, save_file

from d2trace.errors import InputError
from d2trace.models import zoo
from d2trace.models.build import build_model
from d2trace.models.weights.checkpoints import read_checkpoint
from d2trace.models.weights.loading import load_weights

STATE = load_file(zoo.DEMO_WEIGHTS)
FEW = {key: value for key, value in STATE.items() if key.startswith("roi_heads.box_predictor")}
ARRAYS = {key: value.numpy() for key, value in FEW.items()}


def dump(content, file, protocol=2):
    file.write_bytes(pickle.dumps(content, protocol))


def assert_same(state, expected):
    assert state.keys() == expected.keys()
    assert all(torch.equal(state[key], expected[key]) for key in expected)


class MakesFolder:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


WRITERS = {
    "bare": partial(torch.save, FEW),
    "legacy": partial(torch.save, {"model": FEW}, _use_new_zipfile_serialization=False),
    "numpy": partial(torch.save, {"model": ARRAYS, "best": np.float64(0.5)}),
    "trainer": partial(torch.save, {"model": FEW, "trainer": {"args": argparse.Namespace(a=1)}}),
    "prefix": partial(torch.save, {"state_dict": {f"module.{k}": v for k, v in FEW.items()}}),
    "zoo": partial(dump, {"model": ARRAYS, "__author__": "Detectron2 Model Zoo"}),
    "protocol5": partial(dump, {"model": ARRAYS}, protocol=5),
    "pickled tensors": partial(dump, {"model": FEW}),
    "safetensors": partial(save_file, FEW),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_each_kind_reads_whatever_its_name(tmp_path, kind):
    file = tmp_path / "modèle final.pth"
    WRITERS[kind](file)
    assert_same(read_checkpoint(str(file)).state, FEW)
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(InputError, match="final.pth is cut off"):
        read_checkpoint(str(file))


def test_a_checkpoint_from_detectron2_with_optimizer_state(tmp_path):
    model = build_model("demo")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    DetectionCheckpointer(model, str(tmp_path), optimizer=optimizer).save("model", iteration=3)
    assert_same(build_model("demo", tmp_path / "model.pth").state_dict(), STATE)


def test_caffe2_names_load_as_in_detectron2(tmp_path):
    def stem():
        from detectron2.modeling.backbone import BasicStem

        return torch.nn.ModuleDict({"stem": BasicStem(3, 4, "FrozenBN")})

    rng = np.random.default_rng(0)
    shapes = {"conv1_w": (4, 3, 7, 7), "res_conv1_bn_s": 4, "res_conv1_bn_b": 4}
    dump({"blobs": {k: rng.random(v, np.float32) for k, v in shapes.items()}}, tmp_path / "a.pkl")
    ours, stock = stem(), stem()
    load_weights(ours, read_checkpoint(str(tmp_path / "a.pkl")))
    DetectionCheckpointer(stock).load(str(tmp_path / "a.pkl"))
    assert_same(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("save", [torch.save, dump])
def test_code_runs_only_when_trusted(tmp_path, save):
    file, marker = tmp_path / "model.pth", tmp_path / "ran"
    save({"model": MakesFolder(marker)}, file)
    with pytest.raises(InputError, match="mkdir.*\n.*--trust-code"):
        read_checkpoint(str(file))
    save({"model": FEW, "extra": MakesFolder(marker)}, file)
    assert_same(read_checkpoint(str(file)).state, FEW)
    assert not marker.exists()
    read_checkpoint(str(file), trust_code=True)
    assert marker.exists()


@pytest.mark.parametrize(
    "overrides, message",
    [
        (
            "MODEL.ROI_HEADS.NUM_CLASSES 80",
            "cls_score.weight: the checkpoint has 3 classes, the config has 80(.|\n)*"
            "Add: MODEL.ROI_HEADS.NUM_CLASSES 3$",
        ),
        ("MODEL.RESNETS.DEPTH 101", "Add: MODEL.RESNETS.DEPTH 50$"),
        ("MODEL.KEYPOINT_ON True MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS [4]", "KEYPOINT_ON False$"),
        ("MODEL.ROI_MASK_HEAD.NUM_CONV 1", "mask_fcn2.*in the checkpoint, but not in the model"),
        ("MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG True", "CLS_AGNOSTIC_BBOX_REG False$"),
    ],
    ids=["classes", "depth", "missing", "extra", "agnostic"],
)
def test_misfits_name_the_key_and_the_setting(overrides, message):
    with pytest.raises(InputError, match=message):
        build_model("demo", overrides=overrides.split())


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("backbone.bottom_up.stem.conv1.norm.running_var", None, "running_var: not in"),
        ("backbone.fpn_output2.bias", torch.full((32,), torch.nan), "fpn_output2.bias holds NaN"),
        ("pixel_std", torch.ones(3, 1, 1), r"Add: MODEL.PIXEL_STD '\[1.0,1.0,1.0\]'"),
    ],
    ids=["statistics", "nan", "normalisation"],
)
def test_faults_that_detectron2_passes_over(tmp_path, key, value, message):
    state = {name: tensor for name, tensor in {**STATE, key: value}.items() if tensor is not None}
    torch.save(state, tmp_path / "model.pth")
    with pytest.raises(InputError, match=message):
        build_model("demo", tmp_path / "model.pth", ["MODEL.RESNETS.NORM", "FrozenBN"])


def test_a_whole_head_may_be_left_out():
    model = build_model("demo", overrides=["MODEL.MASK_ON", "False"])
    assert not model.roi_heads.mask_on
    assert "also holds roi_heads.mask_head" in model.d2trace_info.notes[0]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Answers each request with the next of `server.replies`: a body, and the length it claims."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body, length = self.server.replies.pop(0)
            self.send_response(200 if body else 404)
            if length:
                self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/model.pkl"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


BODY = pickle.dumps({"model": ARRAYS})


@pytest.mark.parametrize(
    "reply",
    [(BODY[:999], len(BODY)), (BODY[:999], None), (b"", None)],
    ids=["cut", "silent", "404"],
)
def test_a_failed_download_is_not_cached(server, reply):
    server.replies = [reply, (BODY, len(BODY))]
    with pytest.raises(InputError, match=f"{server.url}.*\n.*--weights"):
        read_checkpoint(server.url)
    for _ in range(2):  # the second comes from the cache: the server has no reply left
        assert_same(read_checkpoint(server.url).state, FEW)


def test_the_command_reports_a_failed_download_without_a_traceback(server, tmp_path):
    server.replies = [(BODY[:10], len(BODY))]
    words = ["trace", "--config", "demo", "--weights", server.url, "--output", tmp_path / "out"]
    done = subprocess.run([sys.executable, "-m", "d2trace", *words], capture_output=True, text=True)
    assert done.returncode == 2
    assert server.url in done.stderr and "Traceback" not in done.stderr


def test_urls_that_differ_only_in_their_query_are_different_files(server):
    server.replies = [(BODY, None), (pickle.dumps({"other": np.ones(1)}), None)]
    assert_same(read_checkpoint(f"{server.url}?run=1").state, FEW)
    assert list(read_checkpoint(f"{server.url}?run=2").state) == ["other"]
