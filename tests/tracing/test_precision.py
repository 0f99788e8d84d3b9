"""torch keeps its TF32 switches in a build for CPUs too."""

import subprocess
import sys

import pytest
import torch

# In a process of its own, as torch cannot put every switch back to "not set".
SCRIPT = """
import torch
from d2trace.tracing.precision import _without_tf32
backends, cudnn, products = torch.backends, torch.backends.cudnn, torch.backends.cuda.matmul

def read(owner, name):
    try:
        return getattr(owner, name)() if owner is torch else getattr(owner, name)
    except RuntimeError:
        return "refused"

def state():
    newer = [read(one, "fp32_precision") for one in (cudnn.conv, cudnn.rnn, products)]
    older = [read(one, "allow_tf32") for one in (cudnn, products)]
    return [*newer, *older, read(torch, "get_float32_matmul_precision")]

for setting in [
    "pass",
    "products.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "cudnn.allow_tf32 = False; torch.set_float32_matmul_precision('highest')",
    "backends.fp32_precision = 'tf32'",
    "products.fp32_precision = 'tf32'",
]:
    exec(setting)
    before = state()
    with _without_tf32:
        with _without_tf32:
            pass
        assert state() == ["ieee"] * 3 + [False, False, "highest"], (setting, state())
    assert state() == before, (setting, before, state())
"""


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="has one kind of switch")
def test_both_kinds_of_switch_are_off_while_any_call_runs_and_are_then_put_back():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
