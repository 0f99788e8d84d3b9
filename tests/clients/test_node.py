import json
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import d2trace
from tests.paths import ROOT

ARTIFACT = ROOT / "tests/data/v1/onnx"


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js and npm")
def test_the_node_client_finds_what_python_finds(tmp_path):
    ignore = shutil.ignore_patterns("node_modules")
    client = shutil.copytree(ROOT / "clients/node", tmp_path / "client", ignore=ignore)
    shutil.copy(ARTIFACT / "model.onnx", client)
    install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"]
    subprocess.run([*install, "--no-update-notifier"], cwd=client, check=True, timeout=600)

    shapes = Image.open(ROOT / "d2trace/demo/shapes.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    shapes.convert("RGBA").rotate(90, expand=True).save(client / "turned.png", exif=exif)
    command = ["node", "detect.mjs", "model.onnx", "turned.png"]
    output = subprocess.run(command, cwd=client, check=True, stdout=subprocess.PIPE, timeout=300)

    rows = [json.loads(line) for line in output.stdout.splitlines()]
    found = d2trace.load(ARTIFACT)(shapes)
    assert len(rows) == len(found) > 0
    rows.sort(key=lambda row: row["box"])  # Nearly equal scores may come in either order.
    order = np.lexsort(found.boxes.T[::-1])
    names = [found.labels.class_names[label] for label in found.classes[order]]
    assert [row["class_name"] for row in rows] == names
    np.testing.assert_allclose([row["box"] for row in rows], found.boxes[order], atol=0.1)
    np.testing.assert_allclose([row["score"] for row in rows], found.scores[order], atol=1e-3)
