"""`d2trace.DefaultPredictor`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from d2trace.errors import InputError, tell
from d2trace.evaluation.instances import Kinds, outputs_in
from d2trace.publish import sha256
from d2trace.runtime.predictor import Predictor
from d2trace.workflows.default_predictor import light

_OF_EAGER = ("model", "aug")  # whoever has one of these may change it


class _Quiet(Predictor):
    _notes_shrinking = False  # its advice is an option that this class does not have


class _Cached(_Quiet):
    def _scratch(self) -> Path:
        return self._path.with_name("compiled")


class DefaultPredictor:
    """As detectron2's: a BGR image in, a dict with `instances` out. It runs a verified export.

    `cfg` is detectron2's config, which is exported once into a cache; or an artifact's folder,
    which needs no detectron2, and runs on `device` (default: cpu). An artifact that is code needs
    `trust_code`, and so does a checkpoint that holds code.
    """

    def __init__(self, cfg: Any, *, device: str | None = None, trust_code: bool = False) -> None:
        self._eager: Any = None
        if isinstance(cfg, str | os.PathLike):
            self.cfg: Any = None
            self._run: Predictor = _Quiet(cfg, device=device or "cpu", trust_code=trust_code)
            self.metadata: Any = light.Metadata.of(self._run.manifest.labels)
            self.input_format = self._run.manifest.preprocessing.get("channel_order")
        else:
            self._read_config(cfg, device, trust_code)
        self._format_as_read = self.input_format

    def _read_config(self, cfg: Any, device: str | None, trust_code: bool) -> None:
        if not hasattr(cfg, "merge_from_file"):
            raise InputError(
                f"DefaultPredictor takes the config of get_cfg(), not a {type(cfg).__name__}\n"
                "  Export any other model with d2trace.export, and pass the artifact's folder."
            )
        from detectron2.data import MetadataCatalog

        from d2trace.workflows.default_predictor.cache import cached_export

        self.cfg = cfg.clone()
        if device is not None:
            self.cfg.merge_from_list(["MODEL.DEVICE", str(device)])
        if cfg.DATASETS.TEST:
            self.metadata = MetadataCatalog.get(cfg.DATASETS.TEST[0])
        self.input_format = cfg.INPUT.FORMAT
        if self.input_format not in ("BGR", "RGB"):
            raise InputError(
                f"INPUT.FORMAT is {self.input_format}, and DefaultPredictor takes BGR or RGB\n"
                "  Use d2trace.export and d2trace.load."
            )
        self._run = cached_export(self.cfg, trust_code, _Cached)

    def __call__(self, original_image: np.ndarray) -> dict[str, Any]:
        """`original_image` is H x W x 3 in BGR order, as `cv2.imread` gives it."""
        if not isinstance(original_image, np.ndarray) or original_image.ndim != 3:
            given = getattr(original_image, "shape", type(original_image).__name__)
            raise InputError(
                f"the image must be an H x W x C array, as cv2.imread gives it, and is {given}\n"
                "  cv2.imread gives None for a file that it cannot read; d2trace.load takes paths."
            )
        if self.input_format != self._format_as_read:
            self._go_eager("input_format was changed")
        if original_image.dtype != (dtype := self._run.signature.image.dtype) and self.cfg:
            self._go_eager(f"the export takes {dtype}, and an image is {original_image.dtype}")
        if self._eager is not None:
            self._eager.input_format = self.input_format
            return self._eager(original_image)
        is_turned = original_image.shape[2] == 3 or self.cfg and self.input_format == "RGB"
        found = self._run(original_image[:, :, ::-1] if is_turned else original_image)
        return outputs_in(found, _kinds(self._run._options["device"]))

    @property
    def eager(self) -> Any:
        """detectron2's own predictor. From here on, it answers every call."""
        return self._go_eager("the program uses the model or its resizing itself")

    def __getattr__(self, name: str) -> Any:
        if name in _OF_EAGER and vars(self).get("cfg"):
            return getattr(self.eager, name)
        raise AttributeError(f"{type(self).__name__} has no {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_EAGER:
            setattr(self.eager, name, value)
        else:
            super().__setattr__(name, value)

    def _go_eager(self, cause: str) -> Any:
        if self._eager is not None:
            return self._eager
        if self.cfg is None:
            raise InputError(f"{cause}, and an artifact is fixed\n  Pass the config instead.")
        from detectron2 import engine

        source = self._run.manifest.source
        if sha256(weights := _file_of(self.cfg)) != source["weights_sha256"]:
            raise InputError(f"{cause}, and {weights} has changed since\n  Make a new predictor.")
        tell(f"{cause}, so this predictor runs eager detectron2 from now on, at its speed")
        self._eager = engine.defaults.DefaultPredictor(self.cfg)
        return self._eager


def _file_of(cfg: Any) -> Path:
    from d2trace.models.weights.checkpoints import located

    return located(cfg.MODEL.WEIGHTS)[1]


def _kinds(device: str) -> Kinds:
    """Nothing else holds a result's arrays, so masks need no copy."""
    if find_spec("torch") is None:
        return Kinds(light.Instances, light.Boxes, lambda array: array.view(light.Array))
    import torch

    def tensor(array: np.ndarray) -> Any:
        return torch.from_numpy(np.require(array, None, "W")).to(device)

    if "detectron2.structures" in sys.modules:
        return Kinds.of_detectron2()._replace(tensor=tensor)
    return Kinds(light.Instances, light.Boxes, tensor)
