"""A model's own check is a node named after its message, which runtimes quote on failing."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from d2trace.errors import InputError

TOO_WIDE = "a number that the model computes from sizes does not fit in OpenVINO's 32 bits"
_NAME = re.compile(r'model check [\d.]+: ("(?:[^"\\]|\\.)*")')


def node_name(number: str, message: str) -> str:
    return f"model check {number}: {json.dumps(message)}"


@contextmanager
def naming_failed_checks() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (found := _NAME.search(str(error))) is None:
            raise
        if (message := json.loads(found[1])) == TOO_WIDE:
            raise InputError(f"{message}\n  For this input, export with --format onnx.") from error
        raise InputError(
            f"the model's own check failed: {message}\n  The original model refuses this input too."
        ) from error
