import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import d2trace
from d2trace.models.zoo import DEMO_IMAGE
from d2trace.verify.judges.matching import mask_iou
from tests.paths import ROOT

CLIENT, ARTIFACT, TOOLS = ROOT / "clients/cpp", ROOT / "tests/data/v1/onnx", ROOT / ".conda-cpp"


@pytest.mark.slow
def test_the_cpp_client_finds_what_python_finds(tmp_path):
    create = [
        sys.executable,
        ROOT / "tools/create_env.py",
        TOOLS,
        "--file",
        CLIENT / "environment.yml",
    ]
    subprocess.run(create, check=True)
    env = {**os.environ, "PATH": f"{TOOLS / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    for step in (
        ["-S", CLIENT, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={TOOLS}"],
        ["--build", tmp_path],
    ):
        subprocess.run([TOOLS / "bin/cmake", *step], check=True, env=env)
    command = [tmp_path / "detect", ARTIFACT / "model.onnx", DEMO_IMAGE, tmp_path / "masks"]
    rows = np.loadtxt(subprocess.check_output(command, text=True).splitlines())
    found = d2trace.load(ARTIFACT)(DEMO_IMAGE)
    assert len(found) > 2
    expected = np.column_stack([found.classes, found.scores, found.boxes])
    np.testing.assert_allclose(rows, expected, atol=1e-3)
    for number, mask in enumerate(found.masks):
        assert mask_iou(np.asarray(Image.open(tmp_path / f"masks/{number}.png")) > 0, mask) > 0.999
