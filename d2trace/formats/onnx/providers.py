"""From the name of a device to one of ONNX Runtime's providers, and proof that it is in use."""

from importlib import metadata
from typing import Any

from d2trace.errors import InputError, tell

CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# By device: the provider, and the package that has it.
PROVIDERS = {
    "cuda": (_CUDA, "onnxruntime-gpu"),
    "tensorrt": ("TensorrtExecutionProvider", "onnxruntime-gpu"),
    "coreml": ("CoreMLExecutionProvider", "onnxruntime for macOS"),
    "directml": ("DmlExecutionProvider", "onnxruntime-directml"),
    "openvino": ("OpenVINOExecutionProvider", "onnxruntime-openvino"),
}
_LAYERS = ("Conv", "ConvTranspose", "FusedConv", "Gemm", "FusedGemm", "QLinearConv")


def providers_for(device: str, available: list[str]) -> list[Any]:
    """The CPU comes last in any case: ONNX Runtime keeps sizes and NMS there."""
    if device == "cpu":
        return [CPU]
    kind, _, which = device.partition(":")
    if kind not in PROVIDERS or not (kind == "openvino" or (which or "0").isdecimal()):
        raise InputError(
            f"unknown device {device!r} for ONNX\n"
            f"  Use cpu or one of {', '.join(PROVIDERS)}; a number may follow, as in cuda:1."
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
        return [(provider, {"device_type": which.upper() or "CPU", "precision": "FP32"}), CPU]
    if kind == "coreml":
        return [(provider, {"ModelFormat": "MLProgram"}), CPU]  # the older format runs in fp16
    place = {"device_id": int(which or 0)}
    # TF32 is not the fp32 that was verified, and the default search runs anew for each image size.
    cuda = (_CUDA, {**place, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"})
    if kind == "cuda":
        return [cuda, CPU]
    return [(provider, place), *[cuda] * (kind == "tensorrt" and _CUDA in available), CPU]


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
