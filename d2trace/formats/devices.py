"""What the name of a device says."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from d2trace.errors import InputError, tell


class Device(NamedTuple):
    """As in `tensorrt:1,trt_max_workspace_size=4000000000`."""

    kind: str
    which: str
    options: dict[str, str]

    @classmethod
    def of(cls, text: str) -> "Device":
        name, *pairs = re.split(r",\s*(?=\w+=)", text)  # a value may have commas too
        kind, _, which = name.partition(":")
        return cls(kind, which, dict(pair.split("=", 1) for pair in pairs))


def check_npu(outputs: Sequence[str]) -> None:
    """Intel's NPU computes only in fp16, which counts to 2048 and then skips numbers."""
    if "boxes" in outputs:
        raise InputError(
            "an NPU computes everything in fp16, which is too coarse for boxes and their NMS\n"
            "  Use the cpu or the gpu, or export only the backbone for the NPU: --part backbone."
        )
    tell("an NPU computes in fp16; check the results with `d2trace verify` on this device")
