"""Tensors in the Open Inference Protocol, as JSON or with Triton's binary extension."""

import math
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from d2trace.errors import InputError
from d2trace.manifest import TensorSpec
from d2trace.runtime.records import to_json
from d2trace.serving import json_tensors
from d2trace.signature import Signature

JSON_LENGTH = "Inference-Header-Content-Length"
# By format, as <project>_<format>. The specification lists the first two.
PLATFORMS = {"onnx": "onnx_onnxv1", "torchscript": "pytorch_torchscript", "openvino": "openvino_ir"}
PLATFORMS |= {"graphmodule": "pytorch_pt2", "aoti": "pytorch_aoti"}


def datatype(dtype: Any) -> str:
    return np.dtype(dtype).name.upper().replace("FLOAT", "FP")


def described(
    spec: TensorSpec, signature: Signature, batched: bool, padded: bool
) -> dict[str, Any]:
    """As one image's request or answer holds it: no axis for the batch, and no padding."""
    shape = [size if isinstance(size, int) else -1 for size in spec.shape[batched:]]
    if padded and spec.name in signature.names("detection"):
        shape[0] = -1
    return {"name": spec.name, "datatype": datatype(spec.dtype), "shape": shape}


@dataclass(frozen=True)
class Request:
    """`inputs` holds arrays, or the bytes of an image file. `outputs` says for each that is
    wanted whether to send it in binary; without it, `all_binary` says so for all."""

    id: Any
    inputs: dict[str, Any]
    outputs: dict[str, bool] | None
    all_binary: bool
    score_threshold: float | None


def read_request(body: bytes, json_length: str | None, signature: Signature) -> Request:
    try:
        end = len(body) if json_length is None else int(json_length)
        if not 0 <= end <= len(body):
            raise ValueError(f"{JSON_LENGTH} is {end}, and the body has {len(body)} bytes")
        content, inputs = json_tensors.load(body, end), {}
        for entry in content["inputs"]:
            size = (entry.get("parameters") or {}).get("binary_data_size")
            start, end = end, end + (size or 0)
            inputs[entry["name"]] = _tensor(
                entry, None if size is None else memoryview(body)[start:end], signature
            )
        parameters = content.get("parameters") or {}
        all_binary = bool(parameters.get("binary_data_output"))
        threshold = parameters.get("score_threshold")
        outputs = {
            str(entry["name"]): bool((entry.get("parameters") or {}).get("binary_data", all_binary))
            for entry in content.get("outputs") or ()
        }
        if signature.image.name not in inputs:
            raise ValueError(f"it has no input named {signature.image.name}")
        id_ = None if content.get("id") is None else str(content["id"])
        return Request(
            id_,
            inputs,
            outputs or None,
            all_binary,
            None if threshold is None else float(threshold),
        )
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise InputError(
            f"not an inference request: {cause}\n  GET the model's own path to see its inputs."
        ) from error


def _tensor(entry: dict[str, Any], raw: memoryview | None, signature: Signature) -> Any:
    name, kind, shape = entry["name"], entry["datatype"], entry["shape"]
    spec = next((one for one in signature.inputs if one.name == name), None)
    if spec is None:
        raise ValueError(f"the model has no input named {name}")
    if kind == "BYTES" and spec is signature.image:
        if raw is None and (file := json_tensors.from_base64(entry.get("data"))) is not None:
            return file
        if raw is None or int.from_bytes(raw[:4], "little") != len(raw) - 4:
            raise ValueError("BYTES must be one image file, in base64 or as binary data")
        return raw[4:]
    if kind != datatype(spec.dtype):
        raise ValueError(f"{name} is {datatype(spec.dtype)}, not {kind}")
    values = (
        json_tensors.numbers(entry["data"], spec.dtype)
        if raw is None
        else np.frombuffer(raw, spec.dtype).copy()
    )
    if values is None:
        raise ValueError(f"{name} holds values that are not {kind}")
    if values.size != math.prod(map(int, shape)):
        raise ValueError(f"{name} has {values.size} values, and the shape {shape}")
    return values.reshape(shape)


def write_answer(
    model: str, request: Request, arrays: dict[str, np.ndarray], file: IO[bytes]
) -> dict[str, str]:
    """Writes the body, and gives its headers."""
    wanted = request.outputs or dict.fromkeys(arrays, request.all_binary)
    identity = {} if request.id is None else {"id": request.id}
    file.write(_left_open({"model_name": model, **identity}) + b'"outputs": [')
    for number, (name, is_binary) in enumerate(wanted.items()):
        if name not in arrays:
            raise InputError(f"the model has no output named {name}\n  It has: {', '.join(arrays)}")
        values = arrays[name]
        entry = {"name": name, "datatype": datatype(values.dtype), "shape": values.shape}
        file.write(b", " * (number > 0) + _left_open(entry))
        if is_binary:
            file.write(b'"parameters": {"binary_data_size": %d}' % values.nbytes)
        else:
            file.write(b'"data": ')
            json_tensors.write_numbers(values, file)
        file.write(b"}")
    file.write(b"]}")
    if not any(wanted.values()):
        return {"Content-Type": "application/json"}
    length = file.tell()
    for name in filter(wanted.get, wanted):
        file.write(arrays[name].tobytes())
    return {"Content-Type": "application/octet-stream", JSON_LENGTH: str(length)}


def _left_open(entry: dict[str, Any]) -> bytes:
    """A JSON object, ready for one more key."""
    return to_json(entry).encode()[:-1] + b", "
