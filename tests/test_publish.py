import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

import d2trace
from d2trace.errors import InputError
from d2trace.manifest import Manifest
from d2trace.origins import own_folder
from d2trace.publish import checksums, staged, whole_artifact

ROOT = Path(__file__).parents[1]
FILES = ("model.xml", "model.bin")


def publish(output, text, names=FILES):
    with staged(output) as folder:
        assert not os.listdir(folder)
        for name in names:
            (folder / name).write_text(text)
        Manifest("openvino", [], [], checksums=checksums(folder)).write(folder)


def content(output):
    """The text of the artifact that loading would read, which must be whole."""
    folder = whole_artifact(output)
    expected = Manifest.read(folder).checksums
    assert expected and expected.items() <= checksums(folder).items()
    (text,) = {(folder / name).read_text() for name in expected}
    return text


def tree(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.fixture(params=["alone", "beside notes"])
def output(request, tmp_path):
    """An earlier artifact; the two cases take the two ways of replacing it."""
    publish(tmp_path / "out", "old")
    if request.param == "beside notes":
        (tmp_path / "out/notes").mkdir()
        (tmp_path / "out/notes/mine.txt").write_text("mine")
    return tmp_path / "out"


def test_only_the_earlier_artifact_is_replaced(output):
    output.chmod(0o750)
    kept = set(tree(output)) - set(FILES)
    publish(output, "new", ["model.onnx"])
    assert content(output) == "new" and set(tree(output)) == kept | {"model.onnx"}
    assert os.listdir(output.parent) == ["out"] and output.stat().st_mode & 0o777 == 0o750


def test_a_failed_export_leaves_no_trace(output):
    before = tree(output.parent)
    for target in (output, output.parent / "new/deep"):
        with pytest.raises(RuntimeError), staged(target) as folder:
            (folder / "model.xml").write_text("half")
            raise RuntimeError
    assert tree(output.parent) == before and content(output) == "old"


def test_working_directory_and_symlink(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to("real")
    publish(tmp_path / "link", "first")
    publish(tmp_path / "link", "second")
    assert (tmp_path / "link").is_symlink() and content(tmp_path / "real") == "second"
    monkeypatch.chdir(tmp_path / "real")
    publish(".", "third")
    assert content(Path()) == "third"


def test_the_users_files_are_never_overwritten(tmp_path):
    for name in ("model.xml", "manifest.json"):
        (tmp_path / name).write_text("{}")
        with pytest.raises(InputError, match=f"{name} would be"), staged(tmp_path, FILES):
            pytest.fail("the work was started")
        with pytest.raises(InputError, match=f"{name} would be"):
            publish(tmp_path, "new")
        with pytest.raises(InputError, match="not a folder"):
            publish(tmp_path / name / "below", "new")
        assert tree(tmp_path) == [name] and (tmp_path / name).read_text() == "{}"
        (tmp_path / name).unlink()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("more", [{}, {"format": "onnx", "inputs": [], "outputs": []}])
def test_another_tools_manifest_proves_nothing(tmp_path, more):
    (tmp_path / "notes.txt").write_text("mine")
    theirs = {"format_version": 1, "checksums": checksums(tmp_path), **more}
    (tmp_path / "manifest.json").write_text(json.dumps(theirs))
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="not part of a d2trace artifact"):
        publish(tmp_path, "new")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["model.bin", "manifest.json"])
def test_an_edit_is_never_lost_even_if_made_during_the_export(output, name):
    with pytest.raises(InputError, match=f"{name} has changed"), staged(output) as folder:
        Manifest("onnx", [], []).write(folder)
        text = (output / name).read_text()
        (output / name).write_text(text.replace("old", "own").replace("fp32", "fp16"))
    before = snapshot(output)
    with pytest.raises(InputError, match=f"{name} has changed"), staged(output):
        pytest.fail("the work was started")
    assert snapshot(output) == before and len(before) >= 3


def test_an_artifact_of_the_first_release_is_replaced_and_its_manifest_kept(tmp_path):
    output = shutil.copytree(ROOT / "tests/data/v1/onnx", tmp_path / "out")
    earlier = (output / "manifest.json").read_bytes()
    publish(output, "new")
    assert content(output) == "new" and earlier in snapshot(own_folder()).values()


def test_a_running_export_is_not_swept_by_another(output):
    with staged(output) as folder:
        (folder / "model.onnx").write_text("slow")
        publish(output, "quick")
        Manifest("onnx", [], [], checksums=checksums(folder)).write(folder)
    assert content(output) == "slow"


def interrupt_at(step, action, patch):
    """Run `action` before the given call, counting all that change the disk."""
    calls = count()

    def wrap(original):
        def call(*args, **kwargs):
            if next(calls) == step:
                action()
            return original(*args, **kwargs)

        return call

    for name in ("mkdir", "rename", "link", "unlink", "rmdir", "fsync"):
        patch(os, name, wrap(getattr(os, name)))
    return calls


def test_a_kill_at_every_step_loses_nothing(output):
    clean, outcomes = tree(output.parent), []
    for step in count():
        child = os.fork()
        if not child:
            try:
                interrupt_at(step, lambda: os.kill(os.getpid(), signal.SIGKILL), setattr)
                publish(output, "new")
            finally:
                os._exit(0)
        if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
            break
        outcomes.append(content(output))
        with pytest.raises(RuntimeError), staged(output):  # Recovers, and publishes nothing.
            raise RuntimeError
        assert tree(output.parent) == clean and content(output) == outcomes[-1]
        publish(output, "old")
    assert content(output) == "new"
    assert len(outcomes) > 10 and set(outcomes) == {"old", "new"}


def test_a_full_disk_at_every_step_loses_nothing(output, monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    failures = 0
    for step in count():
        expected = "new"
        with monkeypatch.context() as patch:
            calls = interrupt_at(step, fail, patch.setattr)
            try:
                publish(output, "new")
            except InputError as error:
                assert "No space left" in str(error)
                expected, failures = "old", failures + 1
        assert content(output) == expected and whole_artifact(output) == output
        if next(calls) <= step:
            break
        publish(output, "old")
    assert failures >= 4


def test_twenty_kills_at_random_moments_lose_nothing(output):
    chance, mine = random.Random(0), set(tree(output))
    for _ in range(20):
        child = os.fork()
        if not child:
            try:
                for number in count():
                    publish(output, str(number) * 50_000)
            finally:
                os._exit(1)
        time.sleep(chance.uniform(0, 0.04))
        os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        assert content(output)
    publish(output, "last")
    assert set(tree(output)) == mine and os.listdir(output.parent) == ["out"]


@pytest.mark.slow
def test_twenty_killed_exports_lose_nothing(tmp_path):
    output, shapes = tmp_path / "out", ROOT / "d2trace/demo/shapes.png"
    command = [sys.executable, "-m", "d2trace", "trace", "--config", "demo", "--format", "onnx"]
    command += ["--output", str(output)]
    start = time.monotonic()
    subprocess.run(command, check=True, cwd=ROOT)
    duration = time.monotonic() - start
    expected = d2trace.load(output)(shapes).boxes
    assert len(expected)
    chance, kills = random.Random(0), 0
    while kills < 20:
        if kills == 10:
            (output / "notes.txt").write_text("mine")
        with subprocess.Popen(command, cwd=ROOT) as process:
            with suppress(subprocess.TimeoutExpired):
                assert process.wait(chance.uniform(0, duration)) == 0
            process.kill()
        kills += process.returncode == -signal.SIGKILL
        assert d2trace.load(output)(shapes).boxes == pytest.approx(expected, abs=0.01)
    subprocess.run(command, check=True, cwd=ROOT)
    names = ["manifest.json", "model.onnx", "notes.txt", "recorded.npz"]
    assert tree(tmp_path) == ["out", *(f"out/{name}" for name in names)]
