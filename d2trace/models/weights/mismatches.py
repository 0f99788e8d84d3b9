"""Says why a tensor does not fit the model, and which setting would make it fit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

State = Mapping[str, Tensor]

_DEPTH_BY_RES4_BLOCKS = {6: 50, 23: 101, 36: 152}
# Layers whose first dimension is a setting: pattern, YAML key, LazyConfig key.
_WIDTHS = (
    (r"sem_seg_head\.predictor\.", "MODEL.SEM_SEG_HEAD.NUM_CLASSES", "sem_seg_head.num_classes"),
    (
        r"score_lowres\.bias",
        "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS",
        "roi_heads.keypoint_head.num_keypoints",
    ),
    (r"fpn_lateral\d\.weight", "MODEL.FPN.OUT_CHANNELS", "backbone.out_channels"),
    (r"box_head\.fc1\.bias", "MODEL.ROI_BOX_HEAD.FC_DIM", ""),
    (r"stem\.conv1\.weight", "MODEL.RESNETS.STEM_OUT_CHANNELS", ""),
)
_HEAD_SWITCHES = {
    "roi_heads.mask_head.": "MODEL.MASK_ON False",
    "roi_heads.keypoint_head.": "MODEL.KEYPOINT_ON False",
}


@dataclass(frozen=True)
class Misfit:
    """`yaml` and `python` are the likely override for each kind of config, where one is known."""

    text: str
    yaml: str = ""
    python: str = ""


def explain_shape(key: str, state: State, wanted: State) -> Misfit:
    theirs, ours = tuple(state[key].shape), tuple(wanted[key].shape)
    text = f"{key}: the checkpoint has shape {theirs}, the config has {ours}"
    if not theirs or not ours or theirs[0] == ours[0]:
        return Misfit(text)
    if re.search(r"box_predictor\.(\d+\.)?cls_score\.", key):  # one row is the background
        return _classes(key, theirs[0] - 1, ours[0] - 1, "ROI_HEADS", "roi_heads.num_classes")
    boxes = "head.bbox_pred.bias"
    if key.startswith("head.cls_score.") and boxes in state and boxes in wanted:
        anchors = len(wanted[boxes]) // 4
        if len(state[boxes]) // 4 == anchors:
            return _classes(
                key, theirs[0] // anchors, ours[0] // anchors, "RETINANET", "num_classes"
            )
    if key.endswith("objectness_logits.bias"):
        return Misfit(
            f"{key}: the checkpoint has {theirs[0]} anchors per position, the config has {ours[0]}"
            " (see MODEL.ANCHOR_GENERATOR.SIZES and ASPECT_RATIOS)"
        )
    if _same_classes(state, wanted):
        if key.endswith("box_predictor.bbox_pred.bias") and 4 in (theirs[0], ours[0]):
            return Misfit(text, f"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG {theirs[0] == 4}")
        if key.endswith("mask_head.predictor.bias") and 1 in (theirs[0], ours[0]):
            return Misfit(text, f"MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK {theirs[0] == 1}")
    for pattern, yaml, python in _WIDTHS:
        if re.search(pattern, key):
            return Misfit(text, f"{yaml} {theirs[0]}", python and f"model.{python}={theirs[0]}")
    return Misfit(text)


def explain_missing(key: str, state: State) -> Misfit:
    text = f"{key}: not in the checkpoint"
    for head, switch in _HEAD_SWITCHES.items():
        if key.startswith(head) and not any(name.startswith(head) for name in state):
            has_boxes = any(name.startswith("roi_heads.") for name in state)
            return Misfit(text, switch if has_boxes else "")
    return _with_depth(text, key, state)


def explain_extra(key: str, state: State) -> Misfit:
    return _with_depth(f"{key}: in the checkpoint, but not in the model", key, state)


def _with_depth(text: str, key: str, state: State) -> Misfit:
    pattern = re.compile(r"backbone\..*res4\.(\d+)\.conv3\.weight")
    depth = _DEPTH_BY_RES4_BLOCKS.get(sum(bool(pattern.match(name)) for name in state))
    block = re.match(r"backbone\..*res4\.(\d+)\.conv3\.weight", key)
    if depth is None or block is None or int(block[1]) < min(_DEPTH_BY_RES4_BLOCKS):
        return Misfit(text)
    return Misfit(
        text, f"MODEL.RESNETS.DEPTH {depth}", f"model.backbone.bottom_up.stages.depth={depth}"
    )


def _same_classes(state: State, wanted: State) -> bool:
    key = "roi_heads.box_predictor.cls_score.bias"
    return key in state and key in wanted and state[key].shape == wanted[key].shape


def _classes(key: str, theirs: int, ours: int, section: str, python: str) -> Misfit:
    noun = "class" if theirs == 1 else "classes"
    return Misfit(
        f"{key}: the checkpoint has {theirs} {noun}, the config has {ours}",
        f"MODEL.{section}.NUM_CLASSES {theirs}",
        f"model.{python}={theirs}",
    )
