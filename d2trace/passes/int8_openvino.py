"""Post-training int8 for OpenVINO, by NNCF."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from typing import Any

import nncf
import numpy as np

from d2trace.passes.int8_layers import Operation, hidden_layers

_LAYERS = ("Convolution", "GroupConvolution", "MatMul")
_KINDS = {"Relu": "relu", "Add": "between", "MaxPool": "between", "Interpolate": "between"}


class _Repeatable:
    def __init__(self, inputs: Callable[[], Iterator[dict[str, np.ndarray]]]) -> None:
        self.inputs = inputs

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return self.inputs()


def quantise(model: Any, inputs: Callable[[], Iterator[dict[str, np.ndarray]]]) -> Any:
    operations, from_data = [], set()
    for node in model.get_ordered_ops():
        name, kind = node.get_friendly_name(), node.get_type_name()
        sources = [value.get_node().get_friendly_name() for value in node.input_values()]
        data = [source for source in sources if source in from_data]
        if kind == "Parameter" or (data and kind != "ShapeOf"):
            from_data.add(name)
            is_layer = kind in _LAYERS and data == sources[:1]
            operations.append(
                Operation(name, "layer" if is_layer else _KINDS.get(kind, "other"), data)
            )
    in_float = from_data - hidden_layers(operations)
    nncf.set_log_level(logging.ERROR)
    with redirect_stdout(sys.stderr):  # its progress bars
        return nncf.quantize(
            model,
            nncf.Dataset(_Repeatable(inputs)),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=sum(1 for _ in inputs()),
            ignored_scope=nncf.IgnoredScope(names=sorted(in_float), validate=False),
        )
