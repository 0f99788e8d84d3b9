"""Trace, export and verify detectron2 models.

Names are imported on first use, so that loading an ONNX artifact never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from d2trace.accuracy import evaluate as evaluate
    from d2trace.analysis.inspection import inspect_model as inspect_model
    from d2trace.api import export as export
    from d2trace.api import trace as trace
    from d2trace.bench.compare import benchmark as benchmark
    from d2trace.bulk.run import predict as predict
    from d2trace.errors import D2TraceError as D2TraceError
    from d2trace.errors import InputError as InputError
    from d2trace.errors import TraceError as TraceError
    from d2trace.errors import VerificationError as VerificationError
    from d2trace.evaluation.instances import to_instances as to_instances
    from d2trace.models.build import build_model as build_model
    from d2trace.recheck import verify_artifact as verify_artifact
    from d2trace.rewrites.registry import register_rewrite as register_rewrite
    from d2trace.runtime.detections import Detections as Detections
    from d2trace.runtime.predictor import Predictor as Predictor
    from d2trace.runtime.predictor import load as load
    from d2trace.serving.run import serve as serve
    from d2trace.serving.triton import write_triton_repository as write_triton_repository
    from d2trace.symbolic.replace import replace_part as replace_part
    from d2trace.symbolic.swap import restore_parts as restore_parts
    from d2trace.symbolic.swap import swap_parts as swap_parts
    from d2trace.symbolic.trace import feature_extractor as feature_extractor
    from d2trace.symbolic.trace import symbolic_trace as symbolic_trace
    from d2trace.symbolic.tracer import Tracer as Tracer
    from d2trace.tracing.overrides import symbolic_override as symbolic_override
    from d2trace.tracing.probes import assert_fx_safe as assert_fx_safe
    from d2trace.tracing.probes import is_fx_tracing as is_fx_tracing
    from d2trace.training.hook import ExportHook as ExportHook
    from d2trace.training.qat import prepare_qat as prepare_qat
    from d2trace.training.saving import save_model as save_model
    from d2trace.tuning.run import tune as tune
    from d2trace.verify.part import save_part as save_part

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
    "predict": "bulk.run",
    "evaluate": "accuracy",
    "inspect_model": "analysis.inspection",
    "verify_artifact": "recheck",
    "benchmark": "bench.compare",
    "tune": "tuning.run",
    "serve": "serving.run",
    "write_triton_repository": "serving.triton",
    "save_part": "verify.part",
    "replace_part": "symbolic.replace",
    "prepare_qat": "training.qat",
    "save_model": "training.saving",
}

if not TYPE_CHECKING:  # or editors would take any mistyped name for a real one
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'd2trace' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"d2trace.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*sorted(_HOMES), "__version__"]
