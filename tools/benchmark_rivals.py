"""The other ways to run a detectron2 model, as contenders for tools/benchmark.py.

The hand-made files are detectron2's `TracingAdapter`, traced for one image size.
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import numpy as np

Detect = Callable[[np.ndarray], int]
# By name: the file, and what OpenVINO is told. With no hint, it takes bf16 where the CPU has it.
ROUTES: dict[str, tuple[str, dict[str, str] | None]] = {
    "torchscript": ("model.ts", None),
    "onnx": ("model.onnx", None),
    "openvino fp32": ("model.onnx", {"INFERENCE_PRECISION_HINT": "f32"}),
    "openvino default": ("model.onnx", {}),
    "openvino int8": ("int8.xml", {}),
}
_STRIDE = 32


def make(
    route: str, make_reference: Callable[[], Any], images: list[np.ndarray], folder: Path
) -> None:
    """Writes the file of a route unless it is there. The first image is traced; all calibrate."""
    if (file := folder / ROUTES[route][0]).exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    reference = make_reference()
    inputs = [_padded(reference.prepare(image)["image"]) for image in images]
    if file.suffix != ".xml":
        return _trace(reference.model, inputs[0], file)

    import nncf
    import openvino

    make("onnx", make_reference, images, folder)
    model = nncf.quantize(
        openvino.convert_model(folder / ROUTES["onnx"][0]),
        nncf.Dataset([pixels.numpy() for pixels in inputs]),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(inputs),
        # As a careful user would: 8 bits cannot hold a box's coordinates.
        ignored_scope=nncf.IgnoredScope(types=["Multiply", "Subtract", "Sigmoid"], validate=False),
    )
    openvino.save_model(model, file, compress_to_fp16=False)


def _trace(model: Any, pixels: Any, file: Path) -> None:
    import torch

    def network_only(model: Any, inputs: Any) -> Any:
        if hasattr(model, "roi_heads"):
            found = model.inference(inputs, do_postprocess=False)[0]
        else:
            found = model(inputs)[0]["instances"]
        masks = [found.pred_masks] if found.has("pred_masks") else []
        return found.pred_boxes.tensor, found.scores, found.pred_classes, *masks

    # v0.6's `detectron2.export` imports caffe2, which this part of it does not need.
    spec: Any = find_spec("detectron2.export")
    sys.modules.setdefault(spec.name, module_from_spec(spec))
    from detectron2.export.flatten import TracingAdapter

    adapter = TracingAdapter(model, [{"image": pixels}], network_only).eval()
    with torch.no_grad():
        if file.suffix == ".ts":
            torch.jit.trace(adapter, (pixels,), check_trace=False).save(str(file))
        else:
            torch.onnx.export(
                adapter, (pixels,), str(file), dynamo=False, opset_version=16, input_names=["image"]
            )


def _padded(pixels: Any) -> Any:
    """OpenVINO fails on the padding that the model would add itself."""
    from torch.nn import functional as F

    return F.pad(pixels, (0, -pixels.shape[2] % _STRIDE, 0, -pixels.shape[1] % _STRIDE))


def by_hand(route: str, folder: Path, rule: Any, threads: int) -> Detect:
    """The route's file, between detectron2's own resize and post-processing."""
    import torch
    from detectron2.modeling.postprocessing import detector_postprocess
    from detectron2.structures import Boxes, Instances

    from d2trace.models.info import ModelInfo
    from d2trace.verify.detector.reference import Reference

    torch.set_num_threads(threads)
    name, settings = ROUTES[route]
    network = _open(folder / name, settings, threads)
    reference = Reference(torch.nn.Identity(), ModelInfo(rule))

    def detect(image: np.ndarray) -> int:
        pixels = reference.prepare(image)["image"]
        with torch.no_grad():
            boxes, scores, classes, *masks = map(torch.as_tensor, network(_padded(pixels)))
        found = Instances(pixels.shape[1:], pred_boxes=Boxes(boxes), scores=scores)
        found.pred_classes = classes
        if masks:
            found.pred_masks = masks[0]
        return len(detector_postprocess(found, *image.shape[:2]))

    return detect


def _open(file: Path, settings: dict[str, str] | None, threads: int) -> Callable[[Any], Any]:
    if settings is not None:
        import openvino

        model = openvino.compile_model(file, "CPU", {**settings, "INFERENCE_NUM_THREADS": threads})
        return lambda pixels: model(pixels.numpy()).to_tuple()
    if file.suffix == ".ts":
        import torch

        return torch.jit.load(file)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(str(file), options)
    return lambda pixels: session.run(None, {"image": pixels.numpy()})


def compiled(make_reference: Callable[[], Any]) -> Any:
    """torch.compile on the dense parts; the rest breaks its graph at every other line."""
    reference = make_reference()
    for name, part in reference.model.named_modules():
        if name in ("backbone", "head", "proposal_generator.rpn_head"):
            part.compile()
    return reference
