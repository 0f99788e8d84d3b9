"""Sets the score threshold in a model's bytes, where the `onnx` package need not be installed.

A provider that compiles the graph, as TensorRT's does, reads its constants from the file and never
sees one that was given to the session.
"""

import struct

from d2trace.errors import InputError
from d2trace.signature import THRESHOLD_NAME

# In a TensorProto: field 8, the name, and then field 9, with the four bytes of a float.
_BEFORE = b"\x42%c%b\x4a\x04" % (len(THRESHOLD_NAME), THRESHOLD_NAME.encode())


def with_threshold(model: bytes, threshold: float) -> bytes:
    if model.count(_BEFORE) != 1:
        raise InputError(
            "the score threshold of this file cannot be set on this device\n"
            f"  Export again with --score-threshold {threshold:g}."
        )
    start, view = model.index(_BEFORE) + len(_BEFORE), memoryview(model)
    return b"".join([view[:start], struct.pack("<f", threshold), view[start + 4 :]])
