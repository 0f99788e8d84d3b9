"""Configs of the Python kind (`LazyConfig`): overrides, and what they say about the model."""

import copy
import difflib
import inspect
import pydoc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import LazyConfig, instantiate
from omegaconf import DictConfig, OmegaConf
from torch import nn

from d2trace.errors import InputError
from d2trace.models.config.depth import pixel_ranges
from d2trace.models.config.imports import describe_failure, next_step
from d2trace.models.config.labels import HeadSizes, is_built_in
from d2trace.models.config.mappers import MAPPER, rule_of_mapper
from d2trace.models.info import InputRule
from d2trace.models.weights import ema

_ABSENT = object()


class PythonConfig:
    """Owns a private copy of the settings."""

    PIXEL_TYPE = "dataloader.pixel_type"  # d2trace's own key

    def __init__(self, cfg: DictConfig, origin: str = "the config") -> None:
        if "model" not in cfg:
            raise InputError(f"{origin} defines no `model`\n  Name the config of a whole model.")
        self.cfg = copy.deepcopy(cfg)
        OmegaConf.set_readonly(self.cfg, False)

    @classmethod
    def from_file(cls, file: Path) -> "PythonConfig":
        """One of the zoo, or one saved as YAML."""
        try:
            cfg = LazyConfig.load(str(file))
        except Exception as error:
            hint = next_step(error, "Correct that line.")
            if file.suffix != ".py":  # a saved one may name modules that no longer exist
                hint = "Pass the .py config that it came from."
            raise InputError(
                f"cannot load config {file}\n  {describe_failure(error)}\n  {hint}"
            ) from error
        return cls(cfg, str(file))

    def override(self, words: Sequence[Any]) -> None:
        for word in map(str, words):
            key, equals, _ = word.partition("=")
            if not equals:
                raise InputError(
                    f"override {word}: a Python config takes key=value\n"
                    "  For example: model.roi_heads.num_classes=3"
                )
            try:
                self._check_key(key)
                LazyConfig.apply_overrides(self.cfg, [word])
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"cannot apply override {word}\n  {error}") from error

    def as_json(self) -> None:
        """Python objects have no JSON form."""

    @property
    def weights(self) -> str:
        return self._get("train.init_checkpoint") or ""

    @property
    def test_set(self) -> str | None:
        names = self._get("dataloader.test.dataset.names") or ()
        return names if isinstance(names, str) else next(iter(names), None)

    @property
    def training_set(self) -> str | None:
        names = self._get("dataloader.train.dataset.names") or ()
        if not names and self._get("dataloader.train") and is_built_in(self.test_set):
            return "a data set of its own"
        return names if isinstance(names, str) else next(iter(names), None)

    @property
    def output_folder(self) -> str:
        return self._get("train.output_dir") or ""

    @property
    def augments(self) -> bool:
        """No key says so: such a config wraps its model."""
        return False

    @property
    def evaluates_ema(self) -> bool | None:
        train = self._get("train")
        return ema.asked_for(train) if isinstance(train, DictConfig) else None

    @property
    def proposal_limit(self) -> int | None:
        mapper = self._get(MAPPER)
        return mapper.get("precomputed_proposal_topk") if isinstance(mapper, DictConfig) else None

    def rule(self) -> InputRule:
        if self._get("dataloader.test.collate_fn") is not None:
            raise InputError(
                "dataloader.test.collate_fn could change the pixels that the model sees\n"
                "  If it leaves them alone, add: dataloader.test.collate_fn=null"
            )
        means, spreads = (self._get(f"model.pixel_{name}") for name in ("mean", "std"))
        means, spreads = (one if isinstance(one, Sequence) else () for one in (means, spreads))
        ranges = pixel_ranges(means, spreads, self._get(self.PIXEL_TYPE), self.PIXEL_TYPE, None)
        return rule_of_mapper(self._get(MAPPER), len(means) or 3, ranges)

    def notes(self) -> list[str]:
        return []

    def head_sizes(self) -> HeadSizes:
        return HeadSizes(
            self._get("model.roi_heads.num_classes") or self._get("model.num_classes"),
            self._get("model.sem_seg_head.num_classes"),
            self._get("model.roi_heads.keypoint_head.num_keypoints"),
        )

    def instantiate(self) -> nn.Module:
        cfg = copy.deepcopy(self.cfg)
        if str(self._get("model.device")).startswith("cuda"):
            cfg.model.device = "cpu"
        return instantiate(cfg.model)

    def _get(self, key: str, default: Any = None) -> Any:
        return OmegaConf.select(self.cfg, key, default=default, throw_on_resolution_failure=False)

    def _check_key(self, key: str) -> None:
        """LazyConfig adds a mistyped key without a word, and the override then does nothing."""
        if key == self.PIXEL_TYPE or self._get(key, _ABSENT) is not _ABSENT:
            return
        section, _, name = key.rpartition(".")
        parent = self._get(section) if section else self.cfg
        while parent is None:
            section, _, name = section.rpartition(".")
            parent = self._get(section) if section else self.cfg
        valid = []
        if isinstance(parent, DictConfig):
            valid = [*map(str, parent), *_parameters(parent.get("_target_"))]
        prefix = f"{section}." if section else ""
        if name in valid and key == prefix + name:
            return
        near = difflib.get_close_matches(name, valid, n=1)
        hint = f"Did you mean {prefix}{near[0]}?" if near else f"Valid here: {', '.join(valid)}"
        raise InputError(f"override: unknown config key {key}\n  {hint}")


def _parameters(target: Any) -> list[str]:
    target = pydoc.locate(target) if isinstance(target, str) else target
    if not callable(target):
        return []
    # A class may hand its **kwargs on to its bases.
    calls = (
        [vars(c).get("__init__") for c in target.__mro__] if inspect.isclass(target) else [target]
    )
    functions = [call for call in calls if inspect.isfunction(call)]
    names = {name for call in functions for name in inspect.signature(call).parameters}
    return sorted(names - {"self", "args", "kwargs"})
