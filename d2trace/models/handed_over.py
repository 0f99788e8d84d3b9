"""From whatever the user hands to `trace` or `export` to a model and what is known of it."""

import os
from dataclasses import replace
from typing import Any

from torch import nn

from d2trace.errors import InputError
from d2trace.models.build import build, describe
from d2trace.models.copies import unwrapped
from d2trace.models.further_inputs import given_inputs, with_inputs
from d2trace.models.info import INFO_ATTRIBUTE, InputRule, ModelInfo
from d2trace.models.weights.checkpoints import read_checkpoint
from d2trace.models.weights.fingerprint import state_digest
from d2trace.settings import ModelOptions

_NO_WEIGHTS = {"weights": None, "weights_sha256": None, "random_weights": False, "ema": False}


def resolve(
    model: Any, config: Any, options: ModelOptions, may_augment: bool = False
) -> tuple[nn.Module, ModelInfo]:
    """`model` is a config, a live model or a DefaultPredictor.

    `may_augment` is for uses to which test-time augmentation makes no difference.
    """
    if isinstance(getattr(model, "model", None), nn.Module) and not isinstance(model, nn.Module):
        return _of_predictor(model, config, options)
    model, info = _of_model(model, config, options)
    if any(cls.__name__.endswith("WithTTA") for cls in type(model).__mro__):
        raise InputError(
            f"{type(model).__name__} runs test-time augmentation, which cannot be exported\n"
            "  Pass the model inside it, which makes one pass."
        )
    if info.augments and not may_augment:
        raise InputError(
            "the config sets TEST.AUG.ENABLED, and test-time augmentation cannot be exported\n"
            "  To export one pass, whose AP is usually lower, set: TEST.AUG.ENABLED False"
        )
    return model, info


def _of_model(
    model: Any, config: Any, options: ModelOptions, own_weights: bool = False
) -> tuple[nn.Module, ModelInfo]:
    if not isinstance(model, nn.Module):
        model = build(model, options)
        return model, getattr(model, INFO_ATTRIBUTE)

    model = unwrapped(model)
    saved = weights_record(model, options.weights, options.trust_code) if options.weights else None
    allowed = ["weights"] * bool(saved) + ["class_names"] * (config is not None)
    if given := options.given("imports", "trust_code", "without", "inputs", *allowed):
        raise InputError(
            f"a live model is exported as it is\n  Pass {' and '.join(given)} to build_model."
        )
    own: ModelInfo | None = getattr(model, INFO_ATTRIBUTE, None)
    info = own if config is None else describe(config, options, own_weights)
    if info is None:
        raise InputError(
            "a model does not know how its images are resized, nor their channel order\n"
            "  Pass its config too: config=cfg"
        )
    info = with_inputs(with_inputs(info, given_inputs(own) if own else None), options.inputs)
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
    digest = state_digest(unwrapped(model))
    record = {**_NO_WEIGHTS, "weights": os.path.abspath(file), "weights_sha256": checkpoint.sha256}
    if state_digest(checkpoint.state) == digest:
        return record
    averages = checkpoint.averages.state if checkpoint.averages else {}
    is_averaged = averages and state_digest({**checkpoint.state, **averages}) == digest
    return {**record, "ema": True} if is_averaged else None


def _of_predictor(
    predictor: Any, config: Any, options: ModelOptions
) -> tuple[nn.Module, ModelInfo]:
    """A DefaultPredictor makes one pass, whatever its config says."""
    from d2trace.models.config.own_loaders import rule_of_predictor

    if type(predictor).__call__.__module__.startswith("d2trace."):  # our drop-in
        predictor = predictor.eager
    rule_of_predictor(predictor, InputRule())  # says so if it is something else
    cfg = predictor.cfg if config is None else config
    from_zoo = not cfg.MODEL.WEIGHTS or cfg.MODEL.WEIGHTS.endswith(".pkl")  # training saves .pth
    model, info = _of_model(predictor.model, cfg, options, own_weights=not from_zoo)
    rule = rule_of_predictor(predictor, info.rule)
    return model, replace(info, rule=rule, augments=False)
