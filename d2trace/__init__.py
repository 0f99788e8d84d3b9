"""Trace, export and verify detectron2 models.

Names are imported on first use, so that loading an ONNX artifact never imports torch.
"""

import dis
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from d2trace.capture.rewrites.registry import register_rewrite as register_rewrite
    from d2trace.errors import D2TraceError as D2TraceError
    from d2trace.errors import InputError as InputError
    from d2trace.errors import TraceError as TraceError
    from d2trace.errors import VerificationError as VerificationError
    from d2trace.evaluation.instances import to_instances as to_instances
    from d2trace.models.build import build_model as build_model
    from d2trace.runtime.bulk.run import predict as predict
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
    from d2trace.workflows.bench.run import benchmark as benchmark
    from d2trace.workflows.convert import convert as convert
    from d2trace.workflows.default_predictor.predictor import DefaultPredictor as DefaultPredictor
    from d2trace.workflows.evaluate import evaluate as evaluate
    from d2trace.workflows.export import export as export
    from d2trace.workflows.export import trace as trace
    from d2trace.workflows.inspection.run import inspect_model as inspect_model
    from d2trace.workflows.load_module import load_module as load_module
    from d2trace.workflows.save_part import save_part as save_part
    from d2trace.workflows.training.hook import ExportHook as ExportHook
    from d2trace.workflows.training.qat import prepare_qat as prepare_qat
    from d2trace.workflows.training.saving import save_model as save_model
    from d2trace.workflows.tuning.run import tune as tune
    from d2trace.workflows.verify import verify_artifact as verify_artifact

__version__ = "0.1.0"


def _imports_above() -> Iterator[tuple[str, str]]:
    """They never run. From the compiled code, since a frozen program has no source."""
    for step in dis.get_instructions(sys._getframe(1).f_code):
        if step.opname == "IMPORT_NAME":
            module = step.argval
        elif step.opname == "IMPORT_FROM" and module.startswith(__name__):
            yield step.argval, module


if not TYPE_CHECKING:  # or editors would take any mistyped name for a real one
    _HOMES = dict(_imports_above())
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'd2trace' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
