"""The contenders of benchmark.py that stand in for detectron2's predictor, or for its model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Detect = Callable[[np.ndarray], int]


def _config(name: str, weights: Path) -> Any:
    from detectron2.config import get_cfg

    from d2trace.models.zoo import locate

    (cfg := get_cfg()).merge_from_file(str(locate(name)[0]))
    cfg.MODEL.DEVICE, cfg.MODEL.WEIGHTS, cfg.TEST.DETECTIONS_PER_IMAGE = "cpu", str(weights), 20
    return cfg


def cached_artifact(name: str, weights: Path) -> str:
    import d2trace

    return str(d2trace.DefaultPredictor(_config(name, weights))._run._path)


def default_predictor(home: str, name: str, weights: Path, threads: int) -> Detect:
    """`home` is the module that a program imports it from."""
    import importlib

    import torch

    torch.set_num_threads(threads)
    predictor = importlib.import_module(home).DefaultPredictor(_config(name, weights))
    return lambda image: len(predictor(np.ascontiguousarray(image[:, :, ::-1]))["instances"])


def module(folder: str, is_compiled: bool, threads: int) -> Detect:
    """Its masks are not pasted."""
    import torch

    import d2trace

    torch.set_num_threads(threads)
    run: Any = d2trace.load_module(folder)
    run = torch.compile(run, fullgraph=True, dynamic=True) if is_compiled else run
    return torch.no_grad()(lambda image: len(run(torch.tensor(image))["scores"]))
