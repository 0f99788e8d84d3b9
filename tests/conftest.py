import gc
import logging
import os
import tempfile
from contextlib import suppress
from functools import cache

# Set before any of these libraries is imported, and inherited by every subprocess.
os.environ.update(
    OPENVINO_TELEMETRY_OPTOUT="1",  # OpenVINO and NNCF
    NNCF_CI="1",
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)
_STATE = tempfile.TemporaryDirectory()  # for d2trace's records of where models came from
os.environ["XDG_STATE_HOME"] = _STATE.name
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# pytest would listen to this logger, and torch then records a stack for every step of a trace.
logging.getLogger("torch.__trace").addHandler = lambda handler: None
gc.set_threshold(100_000)  # as `d2trace trace` does


def pytest_collection_finish():
    parse_onnx_operators_once()


def parse_onnx_operators_once():
    """torch has onnxscript parse all of its operators again at each export."""
    with suppress(ImportError):
        from onnxscript.values import TracedOnnxFunction

        TracedOnnxFunction.function_ir = property(cache(TracedOnnxFunction.function_ir.fget))
