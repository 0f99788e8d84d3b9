import json
import os
import subprocess
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
from PIL import Image

from d2trace.cli.main import main
from d2trace.errors import InputError
from d2trace.runtime.ray_data import predict_on_ray
from tests.paths import ROOT

ARTIFACT = ROOT / "tests/data/v1/onnx"

SCRIPT = """
import json, sys, tempfile
from unittest import mock
import ray
from ray._private.node import Node
from d2trace.runtime.ray_data import predict_on_ray

artifact, images, output = sys.argv[1:]
# Even with the dashboard and usage stats off, this server asks cloud metadata addresses where it
# runs. patch.object fails if Ray renames the method, so that it is never started by accident.
with mock.patch.object(Node, "start_api_server"), tempfile.TemporaryDirectory() as scratch:
    ray.init(
        address="local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
        object_store_memory=100 * 2**20, _node_ip_address="127.0.0.1", _temp_dir=scratch,
    )
    try:
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        rows = predict_on_ray(artifact, images, workers=2).take_all()
        # Ray checks a plan for GPUs as it is made, and wants a batch size in it.
        assert isinstance(predict_on_ray(artifact, images, device="cuda"), ray.data.Dataset)
    finally:
        ray.shutdown()
with open(output, "w") as file:
    json.dump(rows, file)
"""


@pytest.mark.skipif(not find_spec("ray"), reason="needs ray[data]")
@pytest.mark.slow
def test_two_workers_give_the_serial_results(tmp_path):
    images = tmp_path / "images"
    images.mkdir()
    shapes = Image.open(ROOT / "d2trace/demo/shapes.png")
    for step in range(6):
        shapes.crop((5 * step, 0, *shapes.size)).save(images / f"{step} é.png")
    (images / "bad.png").touch()
    serial = tmp_path / "serial.jsonl"
    main(["predict", str(ARTIFACT), str(images), "--json", str(serial), "--threads", "1"])

    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "RAY_USAGE_STATS_ENABLED": "0",
        # On any system this means loopback only; otherwise Ray finds its IP by an outside address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [sys.executable, "-c", SCRIPT, ARTIFACT, images, tmp_path / "rows.json"]
    subprocess.run(command, check=True, env=environment, timeout=300)

    rows = sorted(json.loads((tmp_path / "rows.json").read_text()), key=lambda row: row["file"])
    assert [row["json"] for row in rows] == serial.read_text().splitlines()
    assert [row["ok"] for row in rows] == [True] * 6 + [False]
    assert all(json.loads(row["json"])["detections"] for row in rows[:6])


@pytest.mark.skipif(not find_spec("ray"), reason="needs ray[data]")
def test_only_nvidias_devices_ask_ray_for_a_gpu():
    def gpus(device):
        with mock.patch("ray.data.from_items") as plan:
            predict_on_ray(ARTIFACT, ROOT / "d2trace/demo/shapes.png", device=device)
        return plan.return_value.map_batches.call_args.kwargs["num_gpus"]

    assert [*map(gpus, ["cuda", "tensorrt:0,a=b", "openvino:cpu", "coreml"])] == [1, 1, 0, 0]
    with pytest.raises(InputError, match="hides the others"):
        gpus("cuda:1")
