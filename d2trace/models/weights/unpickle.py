"""Reads pickles without running their code.

torch's `weights_only` mode cannot read the zoo's .pkl files, and rejects a whole checkpoint for one
foreign object in its trainer state. Here, whatever is not a tensor, an array or a plain container
comes back as an inert `Skipped`. The module can be passed to `torch.load` as `pickle_module`.
"""

import io
import pickle
import sys
import zipfile
from typing import IO, Any

import numpy as np
import torch

_PLAIN = {
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),
    ("numpy", "dtype"),
    ("torch", "Size"),
    ("torch._utils", "_rebuild_tensor"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_parameter"),
}


class Skipped:
    """Takes the place of an object that only code could rebuild, and drops what it is given."""

    origin = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _drop(self, *args: Any) -> "Skipped":
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = add = _drop


def _empty_array(*_: Any) -> np.ndarray:
    return np.empty(0)  # the pickle then sets its shape, type and data


def _array_from_buffer(data: bytes, dtype: np.dtype, shape: tuple, order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _storage_from_bytes(data: bytes) -> Any:
    return load_torch(io.BytesIO(data))


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _PLAIN:
            return super().find_class(module, name)
        if module.startswith("numpy.") and name == "_reconstruct":
            return _empty_array
        if module.startswith("numpy.") and name == "_frombuffer":
            return _array_from_buffer
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _storage_from_bytes  # torch's own would unpickle without limits
        return type("Skipped", (Skipped,), {"origin": f"{module}.{name}"})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


def load_torch(file: IO[bytes]) -> Any:
    """`torch.load`, within the limits above."""
    start = file.read(512)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program")  # torch.load would run it
    elif not start.startswith(b"\x80") or start[257:262] == b"ustar":
        raise ValueError("it was not written by torch.save")
    file.seek(0)
    return torch.load(file, "cpu", pickle_module=sys.modules[__name__], weights_only=False)
