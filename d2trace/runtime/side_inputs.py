"""Checks what a call gives besides its image against what the graph takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from d2trace.errors import InputError
from d2trace.examples import Arrays, is_tensor, read_tensor
from d2trace.manifest import Manifest, TensorSpec
from d2trace.signature import Signature

Inputs = Mapping[str, Any]


def checked_inputs(manifest: Manifest, given: Inputs | None) -> Arrays:
    """As far as that needs no image. A value that was fixed at export may be given again."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(
            f'inputs is a dict, such as {{"depth": array}}, not a {type(given).__name__}'
        )
    specs = {spec.name: spec for spec in manifest.inputs if spec.example}
    fixed, arrays = manifest.source.get("inputs", {}), {}
    for name, value in given.items():
        if name in specs:
            arrays[name] = _checked(specs[name], value)
        elif name not in fixed:
            advice = f"It takes: {', '.join(specs)}" if specs else "Leave it out."
            raise InputError(f"this artifact has no input {name!r}\n  {advice}")
        elif is_tensor(value) or value != fixed[name]:
            raise InputError(
                f"the input {name!r} was fixed at export, to {fixed[name]!r}\n"
                "  Export again for another value."
            )
    return arrays


def check_complete(signature: Signature, given: Inputs) -> None:
    for spec in signature.further:
        if spec.name not in given:
            raise InputError(
                f"this artifact needs the input {spec.name!r}: {_described(spec)}\n"
                f'  Pass inputs={{"{spec.name}": array}}. For one value that serves all images, '
                f"add: --input {spec.name}=FILE.npy"
            )


def check_lengths(signature: Signature, given: Arrays, size: tuple[int, ...]) -> None:
    """Of the axes that follow an image of this `size`, or that several inputs share."""
    lengths = signature.sides(*size[:2])
    for spec in signature.further:
        shape = given[spec.name].shape
        wanted = tuple(
            lengths.setdefault(axis, length) if isinstance(axis, str) else axis
            for axis, length in zip(spec.shape, shape)
        )
        if shape != wanted:
            raise InputError(
                f"the input {spec.name!r} has the shape {shape}, and this call needs {wanted}\n"
                f"  The graph takes {_described(spec)}, and the image is {size[0]}x{size[1]}."
            )


def _checked(spec: TensorSpec, value: Any) -> np.ndarray:
    array = read_tensor(spec.name, value)
    if not (is_tensor(value) or np.isscalar(value) and hasattr(value, "dtype")):
        # Python's numbers have no width of their own.
        with np.errstate(all="ignore"):
            typed = array.astype(spec.dtype)
        array = typed if np.allclose(typed, array, 1e-6 * (typed.dtype.kind == "f")) else array
    fits = array.ndim == len(spec.shape) and all(
        isinstance(axis, str) or axis == length for axis, length in zip(spec.shape, array.shape)
    )
    if array.dtype != spec.dtype or not fits:
        advice = f'Convert it with .astype("{spec.dtype}").'
        raise InputError(
            f"the input {spec.name!r} must be {_described(spec)}, and is {array.dtype} of "
            f"{list(array.shape)}\n  "
            + (advice if fits else "An axis with a number has that length in every call.")
        )
    for number, (axis, length) in enumerate(zip(spec.shape, array.shape)):
        if length < (least := spec.least(axis)):
            raise InputError(
                f"axis {number} of the input {spec.name!r} has the length {length}\n"
                f"  Give it {least} or more: the graph was not verified with less."
            )
    return array


def _described(spec: TensorSpec) -> str:
    return f"{spec.dtype} of [{', '.join(map(str, spec.shape))}]"


def checked_proposals(proposals: Any) -> np.ndarray:
    advice = "proposals must be Px4 finite numbers: x0, y0, x1, y1 in the image's pixels"
    try:
        boxes = np.array(proposals, np.float32, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(advice) from error
    if boxes.shape == (0,):
        boxes = boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,):
        raise InputError(f"{advice}; these have shape {boxes.shape}")
    if len(bad := np.flatnonzero(~np.isfinite(boxes).all(1))):
        raise InputError(
            f"proposal {bad[0]} is {boxes[bad[0]].tolist()}, with NaN or infinity\n"
            "  Leave out the proposals that are not finite."
        )
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise InputError(f"{advice}\n  One ends before it starts: are they x, y, w, h?")
    return boxes
