"""Post-training int8 for OpenVINO, by NNCF."""

import itertools
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from typing import Any

import nncf
import numpy as np
import openvino

from d2trace.capture.quantized.int8_layers import Operation, hidden_layers
from d2trace.errors import InputError

_LAYERS = ("Convolution", "GroupConvolution", "MatMul")
_KINDS = {"Relu": "relu", "Add": "between", "MaxPool": "between", "Interpolate": "between"}


class _WithDetections:
    """The calibration inputs in which the model finds something.

    On the others the mask head's tensors are empty. NNCF takes their mean, NaN, into its bias
    correction, and every mask comes out flat.
    """

    def __init__(self, model: Any, inputs: Callable[[], Iterator[dict[str, np.ndarray]]]) -> None:
        run = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        has_scores = any("scores" in output.get_names() for output in model.outputs)
        self.inputs = inputs
        self.usable = [not has_scores or bool(run(one)["scores"].any()) for one in inputs()]
        if not any(self.usable):
            raise InputError(
                "the model finds nothing in any calibration image\n"
                "  Pass --calibrate a folder of images like those you will run on."
            )

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return itertools.compress(self.inputs(), self.usable)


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
    calibration = _WithDetections(model, inputs)
    logging.getLogger("nncf").setLevel(logging.ERROR)  # its own call would change shared handlers
    with redirect_stdout(sys.stderr):  # its progress bars
        return nncf.quantize(
            model,
            nncf.Dataset(calibration),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=sum(calibration.usable),
            ignored_scope=nncf.IgnoredScope(names=sorted(in_float), validate=False),
        )
