"""The other ways to run a detectron2 model, as contenders for tools/benchmark.py.

They need `detectron2.export`, which imports on git main but not in the v0.6 release.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Detect = Callable[[np.ndarray], int]


def export_by_hand(reference: Any, image: np.ndarray, folder: Path) -> None:
    """detectron2's `TracingAdapter`, as a TorchScript trace and as legacy ONNX."""
    import torch
    from detectron2.export import TracingAdapter

    def network_only(model: Any, inputs: Any) -> Any:
        if hasattr(model, "roi_heads"):
            found = model.inference(inputs, do_postprocess=False)[0]
        else:
            found = model(inputs)[0]["instances"]
        masks = [found.pred_masks] if found.has("pred_masks") else []
        return found.pred_boxes.tensor, found.scores, found.pred_classes, *masks

    pixels = reference.prepare(image)["image"]
    adapter = TracingAdapter(reference.model, [{"image": pixels}], network_only).eval()
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        torch.jit.trace(adapter, (pixels,), check_trace=False).save(str(folder / "model.ts"))
        torch.onnx.export(
            adapter,
            (pixels,),
            str(folder / "model.onnx"),
            dynamo=False,
            opset_version=16,
            input_names=["image"],
        )


def by_hand(runtime: str, folder: Path, rule: Any, threads: int) -> Detect:
    """The file in `runtime`, between detectron2's own resize and post-processing."""
    import torch
    from detectron2.modeling.postprocessing import detector_postprocess
    from detectron2.structures import Boxes, Instances

    from d2trace.models.info import ModelInfo
    from d2trace.verify.detector.reference import Reference

    torch.set_num_threads(threads)
    network = _open(runtime, folder, threads)
    reference = Reference(torch.nn.Identity(), ModelInfo(rule))

    def detect(image: np.ndarray) -> int:
        pixels = reference.prepare(image)["image"].contiguous()
        with torch.no_grad():
            boxes, scores, classes, *masks = map(torch.as_tensor, network(pixels))
        found = Instances(pixels.shape[1:], pred_boxes=Boxes(boxes), scores=scores)
        found.pred_classes = classes
        if masks:
            found.pred_masks = masks[0]
        return len(detector_postprocess(found, *image.shape[:2]))

    return detect


def _open(runtime: str, folder: Path, threads: int) -> Callable[[Any], Any]:
    if runtime == "torchscript":
        import torch

        return torch.jit.load(folder / "model.ts")
    if runtime == "onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(str(folder / "model.onnx"), options)
        return lambda pixels: session.run(None, {"image": pixels.numpy()})
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(folder / "model.onnx", "CPU", settings)
    return lambda pixels: compiled(pixels.numpy()).to_tuple()


def compiled(make_reference: Callable[[], Any]) -> Any:
    """torch.compile on the dense parts; the rest breaks its graph at every other line."""
    reference = make_reference()
    for name, part in reference.model.named_modules():
        if name in ("backbone", "head", "proposal_generator.rpn_head"):
            part.compile()
    return reference
