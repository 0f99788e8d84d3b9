"""From the name of a device to one of ONNX Runtime's providers, and proof that it is in use."""

import hashlib
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import Any

from d2trace.errors import InputError, tell
from d2trace.formats.base import LoadOptions
from d2trace.formats.devices import Device, check_npu
from d2trace.origins import cache_home

CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# By device: the provider, and the package that has it.
PROVIDERS = {
    "cuda": (_CUDA, "onnxruntime-gpu"),
    "tensorrt": ("TensorrtExecutionProvider", "onnxruntime-gpu"),
    "coreml": ("CoreMLExecutionProvider", "onnxruntime for macOS"),
    "directml": ("DmlExecutionProvider", "onnxruntime-directml"),
    "openvino": ("OpenVINOExecutionProvider", "onnxruntime-openvino"),
}
# TF32 is not the fp32 that was verified, and the default search runs anew for each image size.
CUDA_OPTIONS = {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
_LAYERS = ("Conv", "ConvTranspose", "FusedConv", "Gemm", "FusedGemm", "QLinearConv", "RoiAlign")
_ROI_ALIGN_ON_CUDA = 1, 25  # the first release with a kernel for opset 16 and later


def started_providers(options: LoadOptions, outputs: Sequence[str]) -> list[Any]:
    """For a session, with the libraries and the folders that they need."""
    import onnxruntime

    kind, which, _ = Device.of(options.device)
    if kind in ("cuda", "tensorrt"):
        with redirect_stdout(sys.stderr):  # stdout may carry results
            onnxruntime.preload_dlls()  # pip's CUDA and cuDNN are on no search path
    providers = providers_for(options.device, onnxruntime.get_available_providers())
    release = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    if kind in ("cuda", "tensorrt") and release < _ROI_ALIGN_ON_CUDA and "boxes" in outputs:
        tell("onnxruntime-gpu before 1.25 runs an R-CNN's RoiAlign on the CPU, slowly; upgrade it")
    if kind == "openvino" and which.upper().startswith("NPU"):
        check_npu(outputs)
    if kind == "tensorrt":
        _keep_engines(providers[0][1], options.identity, options.score_threshold, release)
    return providers


def providers_for(device: str, available: list[str]) -> list[Any]:
    """The CPU comes last in any case: ONNX Runtime keeps sizes and NMS there."""
    if device == "cpu":
        return [CPU]
    kind, which, given = Device.of(device)
    if kind not in PROVIDERS or not (kind == "openvino" or (which or "0").isdecimal()):
        raise InputError(
            f"unknown device {device!r} for ONNX\n"
            f"  Use cpu or one of {', '.join(PROVIDERS)}; a number and the provider's options may "
            "follow, as in cuda:1,gpu_mem_limit=4000000000."
        )
    provider, package = PROVIDERS[kind]
    if provider not in available:
        advice = f"Install {package} in its place"
        if any(one.name == package for one in metadata.distributions()):
            advice = f"It was installed over {package}: uninstall both, install only that one"
        raise InputError(
            f"cannot use device {device}: this onnxruntime has no {provider}\n"
            f"  {advice}, or use device cpu."
        )
    if kind == "openvino":
        precision = "FP16" if which.upper().startswith("NPU") else "FP32"
        usual = {"device_type": which.upper() or "CPU", "precision": precision}
        return [(provider, usual | given), CPU]
    if kind == "coreml":  # the older format runs in fp16
        return [(provider, {"ModelFormat": "MLProgram"} | given), CPU]
    place: dict[str, Any] = {"device_id": int(which or 0)}
    if kind == "cuda":
        return [(_CUDA, place | CUDA_OPTIONS | given), CPU]
    behind = [(_CUDA, place | CUDA_OPTIONS)] * (kind == "tensorrt" and _CUDA in available)
    return [(provider, place | given), *behind, CPU]


def _keep_engines(settings: dict[str, Any], *facts: Any) -> None:
    """An engine takes minutes to build. The provider finds it again by the names of the file and
    its nodes, which two checkpoints share, so each set of `facts` gets a folder of its own."""
    if str(settings.setdefault("trt_engine_cache_enable", True)).lower() not in ("true", "1"):
        return
    home = Path(settings.get("trt_engine_cache_path") or cache_home() / "tensorrt")
    folder = home / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        settings["trt_engine_cache_path"] = str(folder)
    except OSError as error:
        settings["trt_engine_cache_enable"] = False
        tell(f"TensorRT's engine cannot be kept ({error}); set D2TRACE_CACHE to another folder")


def check_in_use(session: Any, device: str, provider: str) -> None:
    """Left to itself, ONNX Runtime runs on the CPU whatever a provider cannot."""
    session.disable_fallback()
    if session.get_providers()[0] != provider:
        raise InputError(
            f"ONNX Runtime could not start {provider} for device {device}\n"
            "  Check that its libraries are installed, or use device cpu."
        )
    parts: list[Any] = getattr(session, "get_provider_graph_assignment_info", list)()
    if parts and all(part.ep_name != provider for part in parts):
        raise InputError(
            f"{provider} takes no part of this graph\n"
            "  Export with --static, or use another device."
        )
    on_cpu = [node for part in parts if part.ep_name == CPU for node in part.get_nodes()]
    if layers := sum(node.op_type in _LAYERS for node in on_cpu):
        tell(f"{provider} leaves {layers} layers to the CPU")
