"""The package works when installed, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new git repository, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run("git", *identity, *step, cwd=folder)
    return folder


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_command_traces_the_demo(repository, tmp_path, route):
    source = f"git+{repository.as_uri()}"
    if route == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository)
        (source,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, source)

    away = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    code = "from d2trace.models import zoo; print(zoo.PRESETS)"
    assert run(sys.executable, "-c", code, **away).strip() == str(site / "d2trace" / "configs")
    run(
        site / "bin" / "d2trace",
        "trace",
        "--config",
        "demo",
        "--output",
        "out",
        "--report",
        "r.html",
        **away,
    )
    assert "finds what the original" in (tmp_path / "r.html").read_text()
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert manifest["labels"]["class_names"] == ["circle", "square", "triangle"]
    assert manifest["verification"]
