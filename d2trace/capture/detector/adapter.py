"""A detectron2 model behind the graph contract: a raw image in, named tensors out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from d2trace.capture.detector.further import freed
from d2trace.capture.detector.outputs import (
    detection_outputs,
    image_outputs,
    in_order,
    instances_in,
)
from d2trace.capture.detector.resize import Resize
from d2trace.capture.graph.shapes import fresh_size, size_tensor, upper_bound
from d2trace.capture.own_code.loops.segments import segment_rows
from d2trace.capture.rewrites.class_scores import class_scores_kept, name_class_scores
from d2trace.capture.rewrites.fixed_rows import Marked, blanked, fixed_rows
from d2trace.capture.rewrites.postprocess import unpasted_masks
from d2trace.capture.rewrites.selection import pad_rows
from d2trace.capture.threshold.constant import AdjustableThreshold, final_holders
from d2trace.errors import InputError, TraceError
from d2trace.models.further_inputs import call_model, fixed_inputs
from d2trace.models.info import ModelInfo
from d2trace.models.structures import Boxes, Instances
from d2trace.settings import MAX_SIDE, ExportSettings
from d2trace.signature import COUNT, RESIZED_SIDES, SIDES
from d2trace.tracing.probes import assert_fx_safe
from d2trace.tracing.source import own_place


@dataclass
class Observed:
    """What a call has shown. `per` says, for outputs with rows, what a row stands for."""

    per: dict[str, str] = field(default_factory=dict)
    threshold_use: str | None = None  # what the model does that fixes its score threshold

    def note_threshold_use(self) -> None:
        place = f"\n{own_place() or ''}".rstrip()
        self.threshold_use = self.threshold_use or f"computes with its score threshold{place}"


class Adapter(nn.Module):
    """Runs under the rewrites, and takes ownership of `model`.

    A model with `own_code` never sees more than one image of a batch, nor rows of padding. Without
    `adjustable`, its score threshold stays a plain number.
    """

    def __init__(
        self,
        model: nn.Module,
        info: ModelInfo,
        settings: ExportSettings,
        own_code: bool,
        adjustable: bool = True,
    ) -> None:
        super().__init__()
        if info.proposal_limit is not None and settings.padded:
            raise InputError(
                "a model that takes proposals cannot have a static size or a batch\n"
                "  Leave out --static and --batch."
            )
        if settings.static and any(type(m).__name__ == "ROIAlignRotated" for m in model.modules()):
            raise InputError(
                "rotated NMS needs a loop, and a static graph has none\n  Leave out --static."
            )
        self.model, self.info, self.settings, self.own_code = model, info, settings, own_code
        as_floats = settings.for_accelerators and not own_code  # stock models cast at once
        self.resize = Resize(replace(info.rule, dtype="float32") if as_floats else info.rule)
        observed = Observed()
        # Reached through a function, as torch.export puts back the containers that a call changed.
        self.observed = lambda: observed
        if adjustable and (holders := final_holders(model)):
            threshold = AdjustableThreshold(
                holders[-1].test_score_thresh,
                read=lambda: self.score_threshold,
                on_fixed=observed.note_threshold_use,
            )
            self.register_buffer("score_threshold", torch.tensor(threshold.value))
            for holder in holders:
                holder.test_score_thresh = threshold

    def run(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        image, *others = given.values()
        proposals = None if self.info.proposal_limit is None else others.pop(0)
        if self.settings.for_accelerators:
            image = image.float()  # TensorRT takes bytes only as the input of a cast
        height, width = (fresh_size(side, 1, MAX_SIDE) for side in image.shape[-3:-1])
        size = self.resize.new_size(height, width)
        sizes = dict(zip((*SIDES, *RESIZED_SIDES), (height, width, *size)))
        inputs = [
            {"image": self.resize(one, size), "height": height, "width": width}
            | fixed_inputs(self.info)
            | {spec.name: freed(spec, own, sizes) for spec, own in zip(self.info.further, others)}
            for one in (image.unbind() if self.settings.batch else [image])
        ]
        if proposals is not None:
            inputs[0]["proposals"] = self._resized_proposals(proposals, (height, width), size)
        groups = [[one] for one in inputs] if self.own_code else [inputs]
        with (
            fixed_rows(max(size) if self.settings.static and not self.own_code else 0),
            class_scores_kept(self.settings.class_scores),
        ):
            results = [self._named(result) for group in groups for result in self._run(group)]
        if not self.settings.batch:
            return results[0]
        join = {COUNT: torch.cat}
        return {
            name: join.get(name, torch.stack)([r[name] for r in results]) for name in results[0]
        }

    def _run(self, inputs: list[dict[str, Any]]) -> Any:
        results = call_model(self.model, inputs)
        return [results] if isinstance(results, (Mapping, Instances)) else results  # of one image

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
            probs = unpasted_masks(found)
            outputs = detection_outputs(found, boxes_follow_masks=probs is None)
        if self.settings.class_scores:
            name_class_scores(outputs)
        if found is not None:
            if probs is not None and not self.settings.paste_masks:
                del outputs["masks"]
                outputs = in_order({**outputs, "mask_probs": probs})
            self.observed().per.update(dict.fromkeys(outputs, "detection"))
            if isinstance(found.image_size, Marked):
                valid = found.image_size.valid
                outputs = {name: blanked(rows, valid) for name, rows in outputs.items()}
                limit, outputs[COUNT] = valid.shape[0], valid.long().sum(0, keepdim=True)
            elif self.settings.padded:
                count = outputs["scores"].shape[0]
                limit = _row_limit(count)
                outputs = {name: pad_rows(rows, limit) for name, rows in outputs.items()}
                outputs[COUNT] = size_tensor(count, torch.int64)[None]
        outputs.update(image_outputs(result, outputs))
        if "panoptic" in outputs and result["panoptic_seg"][1] is not None:
            segments = segment_rows(*result["panoptic_seg"])
            if self.settings.padded:
                most = upper_bound(segments.shape[0]) or limit + result["sem_seg"].shape[0]
                assert_fx_safe(segments.shape[0] <= most, "more segments than the file has rows")
                segments = pad_rows(segments, most)
            outputs["segments"] = segments
            self.observed().per["segments"] = "segment"
        return outputs


def _row_limit(count: Any) -> int:
    limit = upper_bound(count)
    if limit is None:
        raise TraceError(
            "--static and --batch need a limit on the number of detections, and this model has "
            "none\n  Add: TEST.DETECTIONS_PER_IMAGE 100, or keep the best with `instances[:100]`."
        )
    return limit
