"""A detectron2 model behind the graph contract: a raw image in, named tensors out."""

from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from d2trace.capture.outputs import detection_outputs, image_outputs, in_order, instances_in
from d2trace.capture.resize import MAX_SIDE, Resize
from d2trace.capture.working_copy import set_threshold, threshold_of
from d2trace.errors import InputError, TraceError
from d2trace.models.info import ModelInfo
from d2trace.rewrites.postprocess import unpasted_masks
from d2trace.rewrites.selection import AdjustableThreshold, pad_rows
from d2trace.settings import ExportSettings
from d2trace.torch_export.shapes import fresh_size, size_tensor, upper_bound
from d2trace.tracing.probes import assert_fx_safe


class Adapter(nn.Module):
    """Runs under the rewrites, and takes ownership of `model`.

    After a call, `row_kinds` says for each output what a row stands for.
    """

    def __init__(self, model: nn.Module, info: ModelInfo, options: ExportSettings) -> None:
        super().__init__()
        if info.proposal_limit is not None and options.padded:
            raise InputError(
                "a model that takes proposals cannot have a static size or a batch\n"
                "  Leave out --static and --batch."
            )
        if options.static and any(type(m).__name__ == "ROIAlignRotated" for m in model.modules()):
            raise InputError(
                "rotated NMS needs a loop, and a static graph has none\n  Leave out --static."
            )
        self.model, self.info, self.options = model, info, options
        self.resize = Resize(info.rule)
        row_kinds: dict[str, str] = {}
        # Reached through a function, as torch.export puts back the containers that a call changed.
        self.row_kinds = lambda: row_kinds
        if (value := threshold_of(model)) is not None:
            self.register_buffer("score_threshold", torch.tensor(value))
            threshold = AdjustableThreshold(value)
            threshold.read = lambda: self.score_threshold
            set_threshold(model, threshold)

    def forward(self, image: Tensor, proposals: Tensor | None = None) -> dict[str, Tensor]:
        assert_fx_safe(image.shape[-1] == 3, "the image must be height x width x 3")
        height, width = (fresh_size(side, 1, MAX_SIDE) for side in image.shape[-3:-1])
        size = self.resize.new_size(height, width)
        inputs = [
            {"image": self.resize(one, size), "height": height, "width": width}
            for one in (image.unbind() if self.options.batch else [image])
        ]
        if proposals is not None:
            inputs[0]["proposals"] = self._resized_proposals(proposals, (height, width), size)
        results = [self._named(result) for result in self.model(inputs)]
        if not self.options.batch:
            return results[0]
        join = {"num_detections": torch.cat}
        return {
            name: join.get(name, torch.stack)([r[name] for r in results]) for name in results[0]
        }

    def _resized_proposals(self, proposals: Tensor, given: Any, size: Any) -> Instances:
        boxes = Boxes(proposals.clone())
        boxes.scale(*(size_tensor(size[axis]) / size_tensor(given[axis]) for axis in (1, 0)))
        boxes.clip(size)
        usable = Instances(size, proposal_boxes=boxes, objectness_logits=proposals[:, 0] * 0)
        return usable[boxes.nonempty()][: self.info.proposal_limit]

    def _named(self, result: Any) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        limit = 0
        if (found := instances_in(result)) is not None:
            outputs = detection_outputs(found)
            if not self.options.paste_masks and (probs := unpasted_masks(found)) is not None:
                del outputs["masks"]
                outputs = in_order({**outputs, "mask_probs": probs})
            self.row_kinds().update(dict.fromkeys(outputs, "detection"))
            if self.options.padded:
                count = outputs["scores"].shape[0]
                limit = _row_limit(count)
                outputs = {name: pad_rows(rows, limit) for name, rows in outputs.items()}
                outputs["num_detections"] = size_tensor(count, torch.int64)[None]
        outputs.update(image_outputs(result))
        if "panoptic" in outputs:
            segments = result["panoptic_seg"][1]
            if not isinstance(segments, Tensor):
                raise TraceError(
                    "this model lists its panoptic segments in Python, which a graph cannot do\n"
                    "  Return them as rows of (id, is thing, category, detection, area)."
                )
            if self.options.padded:
                segments = pad_rows(segments, limit + result["sem_seg"].shape[0])
            outputs["segments"] = segments
            self.row_kinds()["segments"] = "segment"
        return outputs


def _row_limit(count: Any) -> int:
    limit = upper_bound(count)
    if limit is None:
        raise TraceError(
            "--static and --batch need a limit on the number of detections, and this model has "
            "none\n  Add: TEST.DETECTIONS_PER_IMAGE 100, or keep the best with `instances[:100]`."
        )
    return limit
