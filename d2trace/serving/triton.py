"""A model repository for NVIDIA's Triton Inference Server, from an artifact's manifest."""

import json
import os
import re
import shutil
from pathlib import Path

from d2trace.errors import InputError
from d2trace.formats import get_format
from d2trace.formats.onnx.providers import CUDA_OPTIONS
from d2trace.manifest import RECORD_NAME, TensorSpec
from d2trace.publish import whole_file
from d2trace.runtime.artifact import intact_artifact
from d2trace.serving.protocol import datatype


def write_triton_repository(
    artifact: str | os.PathLike[str], repository: str | os.PathLike[str], name: str = "model"
) -> Path:
    """Add the artifact to `repository` as the model `name`, and give that model's folder."""
    folder, manifest = intact_artifact(Path(artifact).expanduser())
    if (backend := get_format(manifest.format).triton_backend) is None:
        raise InputError(
            f"Triton cannot run this {manifest.format} artifact\n  Export with --format onnx."
        )
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InputError(f"Triton cannot name a model {name!r}\n  Use letters, digits, _, . and -.")
    target = Path(repository).expanduser() / name
    if os.path.lexists(target):
        raise InputError(f"{target} exists\n  Move it away, or choose another --name.")
    # The graph has its own axis for a batch, or none, so Triton must not add one.
    lines = [f'name: "{name}"', f'backend: "{backend}"', "max_batch_size: 0"]
    lines += [_tensor("input", spec) for spec in manifest.inputs]
    lines += [_tensor("output", spec) for spec in manifest.outputs]
    lines += _cuda_settings()
    with whole_file(target) as draft:
        (version := draft / "1").mkdir(parents=True)
        for file in set(manifest.checksums) - {RECORD_NAME}:
            shutil.copyfile(folder / file, version / file)
        (version.parent / "config.pbtxt").write_text("\n".join(lines) + "\n", "utf-8")
    return target


def _cuda_settings() -> list[str]:
    """As `d2trace.load` has them. Triton reads them only for an instance on a GPU."""
    options = (f'  parameters {{ key: "{key}" value: "{v}" }}' for key, v in CUDA_OPTIONS.items())
    return [
        'optimization { execution_accelerators { gpu_execution_accelerator { name: "cuda"',
        *options,
        "} } }",
        # Or any parameter that the user adds here would bring the exhaustive search back.
        'parameters { key: "cudnn_conv_algo_search" value { string_value: "1" } }',
    ]


def _tensor(side: str, spec: TensorSpec) -> str:
    dims = [size if isinstance(size, int) else -1 for size in spec.shape]
    # Without a batch axis Triton refuses an empty `reshape`; its backend takes [1] for a scalar.
    shape = f"dims: {dims or [1]}"
    name = json.dumps(spec.name, ensure_ascii=False)
    return f"{side} {{ name: {name} data_type: TYPE_{datatype(spec.dtype)} {shape} }}"
