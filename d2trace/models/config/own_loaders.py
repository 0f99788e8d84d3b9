"""Finds how a script prepares test images where it does not follow its config."""

import sys
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultPredictor
from PIL import Image

from d2trace.errors import InputError
from d2trace.models.config.imports import describe_failure
from d2trace.models.config.mappers import sizes_of
from d2trace.models.config.old_names import old_names_back
from d2trace.models.config.placeholders import going_on_without, is_left_out
from d2trace.models.config.projects import Project
from d2trace.models.config.side_effects import Stopped, without_side_effects
from d2trace.models.info import InputRule, ModelInfo
from d2trace.models.preprocess import eager_inputs
from d2trace.tracing.state import random_state_kept

# The first shows the short side, and the second the limit of the long one.
_PROBES = ((96, 96), (40, 1600), (301, 203), (1500, 2100))
_LOADER = "build_test_loader"
_ADVICE = (
    "Use one bilinear ResizeShortestEdge or Resize there, and change pixels in the model's "
    "forward, where it is traced.\n  If it passes on 16-bit or float values, add: "
    "INPUT.PIXEL_TYPE float32"
)


def rule_of_code(project: Project, cfg: Any, rule: InputRule) -> InputRule:
    """The config's `rule`, unless a trainer or predictor of the `project` has another."""
    rules = {
        f"{trainer.__name__}.{_LOADER}": _rule_of_loader(trainer, cfg, rule)
        for trainer in project.trainers_with_own(_LOADER)
        if not is_left_out(_LOADER)
    }
    for predictor in project.predictors():
        # It was built before any override, and keeps to the config unless the script changed it.
        own, made = rule_of_predictor(predictor, rule), predictor.cfg.INPUT
        sizes = (made.MIN_SIZE_TEST, made.MIN_SIZE_TEST and made.MAX_SIZE_TEST, None)
        is_resized = (own.min_size, own.max_size, own.fixed_size) != sizes
        if is_resized or predictor.input_format != made.FORMAT:
            rules[f"the predictor with {predictor.aug}"] = own
    if len(set(rules.values())) > 1:
        raise InputError(
            f"{' and '.join(sorted(rules))} prepare test images differently\n"
            "  Keep the one that you evaluated with."
        )
    return next(iter(rules.values()), rule)


def rule_of_predictor(predictor: Any, rule: InputRule) -> InputRule:
    """It runs by these attributes, which scripts change after it has read the config."""
    if type(predictor).__call__ is not DefaultPredictor.__call__:
        raise InputError(
            f"{type(predictor).__name__} has a __call__ of its own, which an export would leave "
            "out\n  Move that code into the model, or pass predictor.model and config=cfg."
        )
    sizes = sizes_of(getattr(predictor.aug, "augs", [predictor.aug]), "the predictor's `aug`")
    order = predictor.input_format if rule.channels == 3 else rule.channel_order
    return replace(_resizing(rule, **sizes), channel_order=order)


def _resizing(rule: InputRule, **sizes: Any) -> InputRule:
    return replace(rule, **{"min_size": 0, "max_size": 0, "fixed_size": None, **sizes})


def _rule_of_loader(trainer: type, cfg: Any, rule: InputRule) -> InputRule:
    """The rule that gives the very pixels which the loader gives, for noise of several sizes."""
    random, problem = np.random.default_rng(0), ""
    for depth in dict.fromkeys([rule, replace(rule, ranges=None)]):
        images = [random.integers(0, 256, (*size, rule.channels), np.uint8) for size in _PROBES]
        images = [depth.at_depth(image) for image in images]
        try:
            given = _loaded(trainer, cfg, images)
        except (Exception, Stopped) as error:
            problem = f"fails on a trial image ({describe_failure(error)})"
            continue
        sizes = [tuple(one.shape[1:]) for one in given]
        dtype = "uint8" if given[0].dtype == torch.uint8 else "float32"
        shapes = [
            depth,
            _resizing(depth),
            _resizing(depth, fixed_size=sizes[0]),
            _resizing(depth, min_size=sizes[0][0], max_size=sys.maxsize),
            _resizing(depth, min_size=sizes[0][0], max_size=sizes[1][1]),
        ]
        orders = ("BGR", "RGB") if rule.channels == 3 else (rule.channel_order,)
        for one in (replace(s, dtype=dtype, channel_order=o) for s in shapes for o in orders):
            wanted = (eager_inputs(ModelInfo(one), image)["image"] for image in images)
            if all(torch.equal(a.float(), b.float()) for a, b in zip(wanted, given, strict=True)):
                return one
        problem = "does more to an image than a graph's resize does"
    code = getattr(trainer, _LOADER).__code__
    way_on = f"\n  If it only resizes as the config says, {going_on_without([_LOADER])}"
    raise InputError(
        f"{trainer.__name__}.{_LOADER} ({code.co_filename}:{code.co_firstlineno}) {problem}\n"
        f"  {_ADVICE}{way_on if problem.startswith('fails') else ''}"
    )


def _loaded(trainer: Any, cfg: Any, images: list[np.ndarray]) -> list[torch.Tensor]:
    name, cfg = f"trial_{uuid.uuid4().hex}", cfg.clone()
    cfg.DATASETS.TEST, cfg.DATALOADER.NUM_WORKERS = (name,), 0
    with tempfile.TemporaryDirectory() as folder, random_state_kept():
        records = [_saved(image, Path(folder), number) for number, image in enumerate(images)]
        DatasetCatalog.register(name, lambda: records)
        try:
            with without_side_effects(), old_names_back():
                loader = trainer.build_test_loader(cfg, name)
                given = [record["image"] for batch in loader for record in batch]
        finally:
            DatasetCatalog.remove(name)
            MetadataCatalog.pop(name, None)
    if len(given) != len(images):
        raise ValueError(f"it gave {len(given)} images for {len(images)}")
    return given


def _saved(image: np.ndarray, folder: Path, number: int) -> dict[str, Any]:
    import tifffile

    file = folder / f"{number}.tif"
    if image.dtype == np.uint8 and image.shape[2] <= 4:
        Image.fromarray(image.squeeze()).save(file)
    else:
        colours = "rgb" if image.shape[2] == 3 else "minisblack"
        tifffile.imwrite(file, image.squeeze(), photometric=colours, planarconfig="contig")
    height, width = image.shape[:2]
    record = {"file_name": str(file), "image_id": number, "height": height, "width": width}
    return {**record, "annotations": []}
