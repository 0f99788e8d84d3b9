"""What ONNX Runtime is asked for on devices that are not here. The CPU runs the session."""

from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import pytest

import d2trace
from d2trace.formats.onnx.providers import CPU, PROVIDERS
from d2trace.models.zoo import DEMO_IMAGE
from tests.paths import DATA

ARTIFACT, PART = DATA / "v1" / "onnx", DATA / "53c73ee" / "part"


@pytest.fixture
def asked(monkeypatch, tmp_path):
    seen, real = SimpleNamespace(preloaded=0), onnxruntime.InferenceSession

    def preload():
        seen.preloaded += 1
        print("Failed to load libcudnn.so.9")

    def session(model, settings, providers, **_):
        seen.model, seen.options = model, providers[0][1]
        (opened := real(model, settings, providers=[CPU])).get_providers = lambda: providers[0]
        opened.get_provider_graph_assignment_info = list
        return opened

    monkeypatch.setenv("D2TRACE_CACHE", str(tmp_path))
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload)
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    names = [name for name, _ in PROVIDERS.values()]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: names)
    return seen


def test_cuda_gets_its_libraries_its_options_and_a_word_on_old_builds(
    asked, monkeypatch, capsys, caplog
):
    monkeypatch.setattr(onnxruntime, "__version__", "1.25.0")
    d2trace.load(ARTIFACT, device="cuda:1,gpu_mem_limit=9,cudnn_conv_algo_search=DEFAULT")
    wanted = {"device_id": 1, "use_tf32": 0, "gpu_mem_limit": "9"}
    assert asked.options == wanted | {"cudnn_conv_algo_search": "DEFAULT"}
    assert asked.preloaded == 1 and not capsys.readouterr().out and "RoiAlign" not in caplog.text
    monkeypatch.setattr(onnxruntime, "__version__", "1.24.4")
    d2trace.load(ARTIFACT, device="cuda")
    assert "RoiAlign on the CPU" in caplog.text


def test_an_engine_serves_only_the_weights_and_settings_that_it_was_built_for(asked, tmp_path):
    def folder(artifact=ARTIFACT, device="tensorrt", **options):
        d2trace.load(artifact, device=device, **options)
        assert asked.options["trt_engine_cache_enable"] is True
        return Path(asked.options["trt_engine_cache_path"])

    assert (usual := folder()) == folder() and usual.is_dir() and tmp_path in usual.parents
    other = folder(device="tensorrt,trt_profile_min_shapes=a:1x2,b:3")
    assert asked.options["trt_profile_min_shapes"] == "a:1x2,b:3"
    assert len({usual, other, folder(score_threshold=0.9), folder(PART)}) == 4
    assert folder(device=f"tensorrt,trt_engine_cache_path={tmp_path}/own").parent.name == "own"


def test_a_provider_that_compiles_the_file_finds_the_threshold_in_it(asked):
    predictor = d2trace.load(ARTIFACT, device="tensorrt", score_threshold=1)
    stored = {one.name: one for one in onnx.load_from_string(asked.model).graph.initializer}
    assert onnx.numpy_helper.to_array(stored["score_threshold"]) == 1
    assert len(predictor(DEMO_IMAGE)) == 0 < len(d2trace.load(ARTIFACT, device="cuda")(DEMO_IMAGE))


def test_an_npu_runs_a_part_in_fp16_and_no_boxes(asked):
    d2trace.load(PART, device="openvino:npu")
    assert asked.options == {"device_type": "NPU", "precision": "FP16"}
    with pytest.raises(d2trace.InputError, match="too coarse for boxes"):
        d2trace.load(ARTIFACT, device="openvino:npu")


def test_openvino_gives_an_npu_no_precision_hint_and_no_boxes(monkeypatch):
    from d2trace.formats.base import LoadOptions
    from d2trace.formats.openvino.session import OpenVinoSession

    monkeypatch.setattr(OpenVinoSession, "_compiled", lambda self: dict(self._settings))
    session = OpenVinoSession(PART / "model.onnx", ["p2"], LoadOptions("npu"))
    assert session._request == {"PERFORMANCE_HINT": "LATENCY"}
    with pytest.raises(d2trace.InputError, match="too coarse for boxes"):
        d2trace.load(DATA / "v1" / "openvino", device="npu")
