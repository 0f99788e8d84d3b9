"""Trace, export and verify detectron2 models.

Names are imported on first use, so that loading an ONNX artifact never imports torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "D2TraceError": "errors",
    "InputError": "errors",
    "TraceError": "errors",
    "VerificationError": "errors",
    "is_fx_tracing": "tracing.probes",
    "assert_fx_safe": "tracing.probes",
    "symbolic_override": "tracing.overrides",
    "Tracer": "symbolic.tracer",
    "symbolic_trace": "symbolic.trace",
    "feature_extractor": "symbolic.trace",
    "swap_parts": "symbolic.swap",
    "restore_parts": "symbolic.swap",
    "ExportHook": "training.hook",
    "register_rewrite": "rewrites.registry",
    "to_instances": "evaluation.instances",
    "build_model": "models.build",
    "trace": "api",
    "export": "api",
    "load": "runtime.predictor",
    "Predictor": "runtime.predictor",
    "Detections": "runtime.detections",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'd2trace' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"d2trace.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
