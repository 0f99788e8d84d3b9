"""Configs of the YAML kind (`CfgNode`): merging, overrides, and what they say about the model."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from detectron2.config import get_cfg
from torch import nn
from yacs.config import CfgNode

from d2trace.errors import InputError
from d2trace.models.config.depth import pixel_ranges
from d2trace.models.config.labels import HeadSizes
from d2trace.models.config.own_loaders import rule_of_code
from d2trace.models.config.projects import Project
from d2trace.models.config.yaml_files import NeedsCode
from d2trace.models.info import InputRule, input_rule
from d2trace.models.weights import ema

NEW_KEYS = "ALLOW_NEW_KEYS"  # an override that is no key itself
_OF_DETECTRON_1 = ("MODEL.CONV_BODY", "MODEL.FASTER_RCNN", "FAST_RCNN.ROI_BOX_HEAD", "FPN.FPN_ON")
# Keys that inference never reads. They may be unknown to this detectron2, or of any type.
_INERT = re.compile(
    r"(SOLVER|DATALOADER|GLOBAL|OUTPUT_DIR|SEED|VIS_PERIOD|CUDNN_BENCHMARK|FLOAT32_PRECISION)\b"
    r"|TEST\.(EVAL_PERIOD|EXPECTED_RESULTS|KEYPOINT_OKS_SIGMAS|PRECISE_BN|AUG\.(?!ENABLED))"
    r"|DATASETS\.(TRAIN|PROPOSAL_FILES_|\w+_TRAIN$)|INPUT\.(RANDOM_FLIP|MASK_FORMAT|M.._SIZE_TRAIN)"
    r"|MODEL\.(DEVICE|BACKBONE\.FREEZE_AT|ROI_BOX_HEAD\.(USE_)?FED_LOSS)"
)
# The same, but only where the key is known: a project's own may mean anything.
_FOR_TRAINING = re.compile(
    r".*(_TRAIN$|LOSS|SMOOTH_L1|BATCH_SIZE_PER_IMAGE|POSITIVE_FRACTION|\.IOU_(LABELS|THRESHOLDS)"
    r"|BOUNDARY_THRESH|APPEND_GT|TRAIN_ON_PRED|IGNORE_VALUE|MIN_KEYPOINTS)"
)
# Keys that do change inference, with the value that means "as in versions without the key".
_NEUTRAL_VALUES = {"MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False}
_STOCK_ARCHITECTURES = {"GeneralizedRCNN", "PanopticFPN", "ProposalNetwork", "RetinaNet"}
_STOCK_ARCHITECTURES |= {"SemanticSegmentor", "PanopticDeepLab"}
_PROJECT_OF_KEY = {
    "MODEL.PANOPTIC_DEEPLAB": "panoptic_deeplab",
    "MODEL.INS_EMBED_HEAD": "panoptic_deeplab",
    "MODEL.POINT_HEAD": "point_rend",
    "MODEL.ROI_MASK_HEAD.OUTPUT_SIDE_RESOLUTION": "point_rend",
    "MODEL.SEM_SEG_HEAD.ASPP_": "deeplab",
    "MODEL.RESNETS.RES5_MULTI_GRID": "deeplab",
}


class YacsConfig:
    """Owns a private copy of the settings."""

    PIXEL_TYPE = "INPUT.PIXEL_TYPE"  # d2trace's own key

    def __init__(self, cfg: CfgNode, project: Project) -> None:
        self.cfg, self.project = cfg.clone(), project.for_config(_own_keys(cfg), "")
        self.cfg.defrost()
        self._unknown: dict[str, tuple[Any, str]] = {}  # each one's value, and where it is from
        self._added: list[str] = []

    @classmethod
    def from_settings(
        cls, settings: Mapping, origin: str, project: Project, whole: bool = False
    ) -> "YacsConfig":
        """`whole` settings were a live config, so that each of their keys was meant."""
        project = project.for_config(_own_keys(settings), origin)
        cfg = project.default_config()
        config = cls(cfg, project)
        if settings.get("VERSION", cfg.VERSION) not in (cfg.VERSION, str(cfg.VERSION)):
            raise InputError(
                f"{origin} has VERSION {settings['VERSION']}, not {cfg.VERSION}\n"
                "  Convert it with detectron2.config.upgrade_config."
            )
        for key, value in _leaves(settings):
            if config._set(key, value, origin) or _can_pass_over(key, value, origin):
                continue
            for code in _code_in(value):
                raise code.refusal(origin)
            if not (whole and config._set(key, value, origin, may_add=True)):
                config._unknown[key] = value, origin
        return config

    def override(self, words: Sequence[Any]) -> None:
        """Also decides on the file's unknown keys, since an override may allow them."""
        pairs = dict(_pairs(words))
        allowed = str(pairs.pop(NEW_KEYS, False)).lower() == "true"
        unknown = dict(self._unknown)
        for key, value in pairs.items():
            if not self._set(key, value, "override"):
                unknown[key] = value, "override"
        if old := next((key for key in _OF_DETECTRON_1 if key in self._unknown), None):
            raise InputError(
                f"{self._unknown[old][1]} is a config of Detectron 1 (Caffe2) or of a port of it, "
                f"as {old} shows\n  Describe the model in a detectron2 config. Start from one of "
                "the zoo's Detectron1-Comparisons, which read such weights."
            )
        for key, (value, origin) in unknown.items():
            if not (allowed and self._set(key, value, origin, may_add=True)):
                raise InputError(self._unknown_keys(list(unknown), origin))
        self._added = list(unknown)

    def as_json(self) -> dict:
        """The settings that differ from detectron2's defaults; `build_model` takes them back."""
        return _difference(self.cfg, get_cfg())

    @property
    def weights(self) -> str:
        return self.cfg.MODEL.WEIGHTS or ""

    @property
    def test_set(self) -> str | None:
        names = self.cfg.DATASETS.TEST or self.cfg.DATASETS.TRAIN
        return names if isinstance(names, str) else next(iter(names), None)

    @property
    def training_set(self) -> str | None:
        names = self.cfg.DATASETS.TRAIN
        return names if isinstance(names, str) else next(iter(names), None)

    @property
    def output_folder(self) -> str:
        return self.cfg.OUTPUT_DIR

    @property
    def augments(self) -> bool:
        return bool(self.cfg.TEST.AUG.ENABLED)

    @property
    def evaluates_ema(self) -> bool | None:
        # DiffusionDet has the key that would say so, and evaluates the averages whatever it says.
        return ema.asked_for(self.cfg, self.cfg.MODEL.META_ARCHITECTURE == "DiffusionDet")

    @property
    def proposal_limit(self) -> int | None:
        given = self.cfg.MODEL.PROPOSAL_GENERATOR.NAME == "PrecomputedProposals"
        return self.cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST if given else None

    def rule(self) -> InputRule:
        given = self.cfg.INPUT
        if given.MIN_SIZE_TEST < 0 or (given.MIN_SIZE_TEST and given.MAX_SIZE_TEST <= 0):
            raise InputError(
                "INPUT.MIN_SIZE_TEST and INPUT.MAX_SIZE_TEST must be positive\n"
                "  To keep each image's own size, set INPUT.MIN_SIZE_TEST 0."
            )
        sizes = {"min_size": given.MIN_SIZE_TEST, "max_size": given.MAX_SIZE_TEST}
        sizes = sizes if given.MIN_SIZE_TEST else {}
        model = self.cfg.MODEL
        means, is_stock = model.PIXEL_MEAN, model.META_ARCHITECTURE in _STOCK_ARCHITECTURES

        def rule_if(is_stock: bool | None) -> InputRule:
            stated = given.get("PIXEL_TYPE")
            ranges = pixel_ranges(means, model.PIXEL_STD, stated, self.PIXEL_TYPE, is_stock)
            rule = input_rule("INPUT.FORMAT", given.FORMAT, len(means), "float32", ranges, **sizes)
            return rule_of_code(self.project, self.cfg, rule)

        if not is_stock and self.project.reads_as_detectron2():
            return rule_if(None)
        has_loader = not is_stock and self.project.trainers_with_own("build_test_loader")
        if has_loader and not (rule := rule_if(True)).ranges:  # it takes nothing but bytes
            return rule
        return rule_if(is_stock)

    def notes(self) -> list[str]:
        added = ", ".join(self._added)
        return [f"detectron2 does not know {added}; only your own code can read that"] * bool(added)

    def head_sizes(self) -> HeadSizes:
        model = self.cfg.MODEL
        kind = model.META_ARCHITECTURE
        stuff = model.SEM_SEG_HEAD.NUM_CLASSES
        keypoints = model.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS if model.KEYPOINT_ON else None
        if kind == "ProposalNetwork":
            return HeadSizes(things=0)
        if kind == "SemanticSegmentor":
            return HeadSizes(0, stuff)
        if kind == "RetinaNet":
            return HeadSizes(model.RETINANET.NUM_CLASSES)
        if kind in ("GeneralizedRCNN", "PanopticFPN"):
            things = model.ROI_HEADS.NUM_CLASSES
            return HeadSizes(things, stuff if kind == "PanopticFPN" else None, keypoints)
        # We cannot know which key another architecture reads, so all that were set must agree.
        changed = dict(_leaves(self.as_json()))
        counts = {value for key, value in changed.items() if key.endswith(".NUM_CLASSES")}
        counts = counts or {model.ROI_HEADS.NUM_CLASSES}
        return HeadSizes(counts.pop() if len(counts) == 1 else None, stuff, keypoints, True)

    def instantiate(self) -> nn.Module:
        cfg = self.cfg.clone()
        cfg.MODEL.DEVICE = "cpu"
        if "USE_FED_LOSS" in cfg.MODEL.ROI_BOX_HEAD:
            cfg.MODEL.ROI_BOX_HEAD.USE_FED_LOSS = False  # a training loss that reads the data set
        return self.project.build(cfg)

    def _set(self, key: str, value: Any, origin: str, may_add: bool = False) -> bool:
        """False if there is no such key."""
        *sections, name = key.split(".")
        node, may_add = self.cfg, may_add or key == self.PIXEL_TYPE
        for section in sections:
            if section not in node and (may_add or node.is_new_allowed()):
                node[section] = type(node)(new_allowed=True)
            node = node.get(section)
            if not isinstance(node, CfgNode):
                return bool(_INERT.match(key))
        if name not in node and not (may_add or node.is_new_allowed()):
            return False
        old, new = node.get(name), node._decode_cfg_value(value)
        if isinstance(old, CfgNode) and new is None:  # a section with every line commented out
            return True
        try:
            for code in _code_in(new):
                raise code.refusal(origin)
            node[name] = _coerce(new, old, f"{origin}: {key}")
        except InputError:
            # DeepLab takes the size of its pooling window from the training crop.
            is_crop = (
                key.startswith("INPUT.CROP") and "ASPP_CHANNELS" not in self.cfg.MODEL.SEM_SEG_HEAD
            )
            if not (is_crop or _INERT.match(key) or _FOR_TRAINING.match(key) and is_stock_key(key)):
                raise
        return True

    def _unknown_keys(self, keys: list[str], origin: str) -> str:
        more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
        lines = [f"{origin}: unknown config key {', '.join(keys[:3])}{more}"]
        for prefix, project in _PROJECT_OF_KEY.items():
            if any(key.startswith(prefix) for key in keys):
                return f"{lines[0]}\n  Add: --import detectron2.projects.{project}"
        known = [key for key, _ in _leaves(self.cfg)]
        near = difflib.get_close_matches(keys[0].upper(), known, n=1, cutoff=0.8)
        near = near or [key for key in known if key.endswith(f".{keys[0].upper()}")]
        if near:
            lines.append(f"Did you mean {' or '.join(near)}?")
        lines += [
            "If your own code adds it, pass --import with its folder, or the module of "
            "add_*_config(cfg).",
            f"If a script only set it, delete it, or keep it by adding: {NEW_KEYS} True",
        ]
        return "\n  ".join(lines)


def _leaves(settings: Mapping, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _own_keys(settings: Mapping) -> set[str]:
    return dict(_leaves(settings)).keys() - dict(_leaves(get_cfg())).keys()


def _difference(settings: Mapping, defaults: Mapping) -> dict:
    changed = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            if inner := _difference(value, defaults.get(key, {})):
                changed[key] = inner
        elif key not in defaults or defaults[key] != value:
            changed[key] = value
    return changed


def _code_in(value: Any) -> Iterator[NeedsCode]:
    if isinstance(value, NeedsCode):
        yield value
    elif isinstance(value, list | tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _code_in(inner)


def changes_inference(key: str) -> bool:
    is_data = key.startswith(("DATASETS.", "INPUT.CROP"))
    return not (is_data or _INERT.match(key) or _FOR_TRAINING.match(key) and is_stock_key(key))


def is_stock_key(key: str) -> bool:
    return key in dict(_leaves(get_cfg()))


def _can_pass_over(key: str, value: Any, origin: str) -> bool:
    if key in _NEUTRAL_VALUES and value != _NEUTRAL_VALUES[key]:
        raise InputError(
            f"{origin}: {key} is {value}, which changes the results, and the installed detectron2 "
            "does not have it\n  Export with the detectron2 version that trained the model."
        )
    return key in _NEUTRAL_VALUES or bool(_INERT.match(key))


def _coerce(new: Any, old: Any, what: str) -> Any:
    if old is None or type(new) is type(old):
        return new
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return type(old)(new)
    if type(old) is float and type(new) is int:
        return float(new)
    if type(old) is int and type(new) is float and new.is_integer():
        return int(new)
    if type(old) is bool and str(new).lower() in ("true", "false", "1", "0"):
        return str(new).lower() in ("true", "1")
    if what.endswith("DATASETS.TEST") and isinstance(new, str | None):  # a comma was left out
        return (new,) if new else ()
    if new is None and isinstance(old, str):  # as in NORM: None
        return None
    if isinstance(old, CfgNode):
        raise InputError(f"{what} is a section, but was given the value {new!r}")
    raise InputError(f"{what} must be of type {type(old).__name__}, such as {old!r}, not {new!r}")


def _pairs(words: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    rest = list(words)
    while rest:
        key, equals, value = str(rest.pop(0)).partition("=")
        if not equals and not rest:
            raise InputError(f"override {key} has no value\n  Write KEY VALUE or KEY=VALUE.")
        yield key, value if equals else rest.pop(0)
