"""The only door to what torch keeps private or experimental, and to every patch of torch.

Import a name of `NAMES` from here. Each is looked up when it is first asked for, since old releases
lack many and some are slow to import. `patches` has the patches.
"""

import pkgutil
from typing import Any

import torch

from d2trace.tracing.patcher import unpatched

_SHAPES, _ONNX = "torch.fx.experimental.symbolic_shapes", "torch.onnx._internal"
NAMES = {
    # For symbolic tracing, on every supported release.
    "assert_": "torch:_assert",
    "assert_async": "torch:_assert_async",
    "BatchNorm": "torch.nn.modules.batchnorm:_BatchNorm",
    "ConvNd": "torch.nn.modules.conv:_ConvNd",
    "fuse": "torch.fx.experimental.optimization:fuse",
    "fx_state": "torch.fx._symbolic_trace",
    "load_from_state_dict": "torch.nn:Module._load_from_state_dict",
    "module_internals": "torch.nn.modules.module",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "pair": "torch.nn.modules.utils:_pair",
    "pytree": "torch.utils._pytree",
    "PyTreeCodeGen": "torch.fx.graph:_PyTreeCodeGen",
    "PyTreeInfo": "torch.fx.graph:_PyTreeInfo",
    "side_effectful_functions": "torch.fx.node:_side_effectful_functions",
    # For capture.
    "check": "torch:_check",
    "constrain_range_for_size": f"{_SHAPES}:_constrain_range_for_size",
    "decomposed_quantization": "torch.ao.quantization.fx._decomposed",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "export_internals": "torch._export",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "free_symbols": f"{_SHAPES}:free_symbols",
    "GuardOnDataDependentSymNode": f"{_SHAPES}:GuardOnDataDependentSymNode",
    "is_alias_of": "torch._C:_is_alias_of",
    "make_fx": "torch.fx.experimental.proxy_tensor:make_fx",
    "statically_known_true": f"{_SHAPES}:statically_known_true",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "TrainingIRVerifier": "torch._export.verifier:TrainingIRVerifier",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "while_loop_op": "torch._higher_order_ops.while_loop:while_loop_op",
    # For the formats.
    "aoti_compile": "torch._inductor:aoti_compile_and_package",
    "aoti_load": "torch._inductor:aoti_load_package",
    "inductor_cache_dir": "torch._inductor.runtime.cache_dir_utils:cache_dir",
    "inductor_codecache": "torch._inductor.codecache",
    "onnx_call_op": f"{_ONNX}.exporter._torchlib.ops.hop:call_op",
    "onnx_decompositions": f"{_ONNX}.exporter._decomp:create_onnx_friendly_decomposition_table",
    "onnx_overloads": f"{_ONNX}.exporter._decomp:get_onnx_implemented_overloads",
    "onnx_promotion_rule": f"{_ONNX}.fx.passes.type_promotion:get_type_promotion_rule",
    "OnnxRegistry": f"{_ONNX}.exporter._registration:ONNXRegistry",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
}


def find(path: str) -> Any:
    try:
        return unpatched(pkgutil.resolve_name(path))
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"torch {torch.__version__} has no {path.replace(':', '.')}; docs/versions.md lists "
            "the releases that d2trace supports"
        ) from error


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return find(NAMES[name])
