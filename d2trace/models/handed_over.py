"""From whatever the user hands to `trace` or `export` to a model and what is known of it."""

import os
from dataclasses import replace
from typing import Any

from torch import nn

from d2trace.errors import InputError
from d2trace.models.build import build_model, describe
from d2trace.models.checkpoints import read_checkpoint
from d2trace.models.copies import unwrapped
from d2trace.models.fingerprint import state_digest
from d2trace.models.info import INFO_ATTRIBUTE, ModelInfo

_NO_WEIGHTS = {"weights": None, "weights_sha256": None, "random_weights": False, "ema": False}


def resolve(model: Any, config: Any, options: dict[str, Any]) -> tuple[nn.Module, ModelInfo]:
    """`model` is a config, a live model or a DefaultPredictor. `options` are `build_model`'s."""
    if isinstance(getattr(model, "model", None), nn.Module) and not isinstance(model, nn.Module):
        model, config = _inside_predictor(model, config)
    if not isinstance(model, nn.Module):
        model = build_model(model, **options)
        return model, getattr(model, INFO_ATTRIBUTE)

    with_config = ("imports", "trust_code", "class_names", "without")
    model, saved = unwrapped(model), None
    if options.get("weights"):
        saved = weights_record(model, options["weights"], options.get("trust_code", False))
    allowed = (*with_config, *["weights"] * bool(saved))
    given = [name for name, value in options.items() if value and name not in allowed]
    given += ["class_names"] * bool(options.get("class_names") and config is None)
    if given:
        raise InputError(
            f"a live model is exported as it is\n  Pass {' and '.join(given)} to build_model."
        )
    own: ModelInfo | None = getattr(model, INFO_ATTRIBUTE, None)
    info = (
        own
        if config is None
        else describe(config, **{n: options[n] for n in with_config if n in options})
    )
    if info is None:
        raise InputError(
            "a model does not know how its images are resized, nor their channel order\n"
            "  Pass its config too: config=cfg"
        )
    # The weights that it was built with say nothing once it has been trained or changed.
    digest, weights = state_digest(model), dict(_NO_WEIGHTS)
    if own and own.source.get("state_sha256") == digest:
        weights = {name: own.source.get(name, absent) for name, absent in _NO_WEIGHTS.items()}
    source = {**info.source, **weights, **(saved or {}), "state_sha256": digest, "live": True}
    return model, replace(info, source=source, reference_notes=own.reference_notes if own else ())


def weights_record(model: nn.Module, file: Any, trust_code: bool) -> dict[str, Any] | None:
    """What a manifest says of the checkpoint `file`, if that holds the very weights of `model`."""
    try:
        checkpoint = read_checkpoint(os.fspath(file), trust_code)
    except InputError:
        return None
    if state_digest(checkpoint.state) != state_digest(unwrapped(model)):
        return None
    return {**_NO_WEIGHTS, "weights": os.path.abspath(file), "weights_sha256": checkpoint.sha256}


def _inside_predictor(predictor: Any, config: Any) -> tuple[nn.Module, Any]:
    from detectron2.data.transforms import ResizeShortestEdge
    from detectron2.engine import DefaultPredictor

    if type(predictor).__call__ is not DefaultPredictor.__call__:
        raise InputError(
            f"{type(predictor).__name__} has a __call__ of its own, which an export would leave "
            "out\n  Move that code into the model, or pass predictor.model and config=cfg."
        )
    cfg = (predictor.cfg if config is None else config).clone()
    cfg.defrost()
    resize = predictor.aug
    stock = ResizeShortestEdge(cfg.INPUT.MIN_SIZE_TEST)
    plain = type(resize) is ResizeShortestEdge and resize.interp == stock.interp
    if not plain or len(set(resize.short_edge_length)) != 1:
        raise InputError(
            f"the predictor's `aug` cannot be put in a graph: {resize}\n"
            "  Use one bilinear ResizeShortestEdge with one size."
        )
    # It runs by these attributes, which scripts change after it has read the config.
    cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST = resize.short_edge_length[0], resize.max_size
    cfg.INPUT.FORMAT = predictor.input_format
    return predictor.model, cfg
