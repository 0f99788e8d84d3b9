"""A container's limits, from files laid out as the kernel's."""

import os
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import d2trace
from d2trace import machine
from d2trace.formats.base import LoadOptions
from d2trace.formats.torch.session import session_for
from d2trace.runtime.pool import PredictorPool
from tests.paths import DATA

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
V1 = "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n1:name=systemd:/\n"


@pytest.fixture
def contained(tmp_path, monkeypatch):
    """On a host of 64 cores."""

    def contain(own, files, allowed=64):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip() + "\n")
        monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
        monkeypatch.setattr(machine, "_GROUPS", tmp_path)
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)))
        machine._limits.cache_clear()

    yield contain
    machine._limits.cache_clear()


@pytest.mark.parametrize(
    ("own", "files", "allowed", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64, None),
        ("0::/", {"cpu.max": "max 100000"}, 6, 6),
        ("0::/", {"cpu.max": "250000 100000"}, 64, 3),
        ("0::/", {"cpu.max": "250000 100000"}, 2, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 64, 1),
        ("0::/job/step", {"job/cpu.max": "200 100", "job/step/cpu.max": "800 100"}, 64, 2),
        (V1, {"cpu/cpu.cfs_quota_us": 400, "cpu/cpu.cfs_period_us": 100}, 64, 4),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 64, None),
    ],
)
def test_cores(contained, own, files, allowed, cores):
    contained(own, files, allowed)
    assert (machine.core_limit(), machine.usable_cores()) == (cores, cores or 64)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/a/b", {"a/memory.max": 10**8, "a/b/memory.max": "max"}),
        (
            V1,
            {"memory/docker/a/memory.limit_in_bytes": 10**8, "memory/memory.limit_in_bytes": 2**63},
        ),
    ],
)
def test_an_image_that_only_the_host_could_hold_is_refused(contained, own, files):
    contained(own, files)
    with pytest.raises(d2trace.InputError, match="0.2 GB.*container has 0.1"):
        d2trace.load(DATA / "v1/onnx", threads=1)(np.zeros((2000, 2000, 3), np.uint8))


def test_runtimes_keep_to_the_quota_unless_they_are_told_otherwise(contained, monkeypatch):
    contained("0::/", {"cpu.max": "200 100"})
    counts = []
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda _file, settings, **_: counts.append(settings.intra_op_num_threads),
    )
    d2trace.load(DATA / "v1/onnx")
    d2trace.load(DATA / "v1/onnx", threads=5)
    PredictorPool(DATA / "v1/onnx").close()
    assert counts == [2, 5, 1, 1]

    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    (module := torch.nn.Module()).forward = dict
    session_for(module, LoadOptions())({})
    assert counts[4:] == [2, 32]
