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
_OF_ANY_DETECTION = ("boxes", "scores", "classes")
_KINDS = {"Relu": "relu", "Add": "between", "MaxPool": "between", "Interpolate": "between"}


class _WithDetections:
    """The calibration inputs, but for those in which a model with heads on them finds nothing.

    On those the mask head's tensors are empty. NNCF takes their mean, NaN, into its bias
    correction, and every mask comes out flat.
    """

    def __init__(self, model: Any, inputs: Callable[[], Iterator[dict[str, np.ndarray]]]) -> None:
        run = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        names = {name for output in model.outputs for name in output.get_names()}
        has_heads = "scores" in names and len(model.outputs) > len(_OF_ANY_DETECTION)
        self.inputs, self.usable = inputs, list[bool]()
        for one in inputs():
            is_known = "scores" not in names or not has_heads and any(self.usable)
            self.usable.append(is_known or bool(run(one)["scores"].any()))
        if not any(self.usable):
            raise InputError(
                "the model finds nothing in any calibration image\n"
                "  Pass --calibrate a folder of images like those you will run on."
            )

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return itertools.compress(self.inputs(), self.usable)


def quantise(model: Any, inputs: Callable[[], Iterator[dict[str, np.ndarray]]]) -> Any:
    _drop_factors_of_one(model)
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
            # CPUs without VNNI add pairs of products in 16 bits, which full weights overflow.
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.ENABLE
            ),
        )


def _drop_factors_of_one(model: Any) -> None:
    """OpenVINO reads Gemm with its two factors, which would part a linear layer from its ReLU."""
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Multiply":
            value, factor = node.input_value(0), node.input_value(1).get_node()
            if factor.get_type_name() == "Constant" and np.array_equal(factor.data, 1):
                node.output(0).replace(value)
