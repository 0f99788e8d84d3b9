"""Builds again the model that a published artifact was made from."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from d2trace.errors import InputError
from d2trace.examples import is_tensor, made_up
from d2trace.manifest import Manifest
from d2trace.models.recorded import check_recorded_source
from d2trace.models.zoo import locate
from d2trace.origins import HIDDEN, is_hidden, recalled, without_paths
from d2trace.runtime.side_inputs import checked_inputs
from d2trace.settings import ModelOptions
from d2trace.shell import typed
from d2trace.signature import Signature

if TYPE_CHECKING:
    from d2trace.verify.detector.reference import Reference


def reference_for(
    manifest: Manifest, model: Any, options: ModelOptions, config: Any = None
) -> "Reference":
    """The eager model of an artifact. Takes what `verify_artifact` takes."""
    check_recorded_source(manifest.source, model, options.trust_code)
    source, trusted = recalled(manifest.source), True
    # The model is built with what the manifest keeps of the examples, as its random weights were.
    kept = {s.name: made_up(s.example, s.dtype) for s in manifest.inputs if s.example}
    given = dict(options.inputs or {})
    tensors = [name for name in given if name in kept or is_tensor(given[name])]
    tensors = tensors if manifest.part is None else []
    examples = checked_inputs(manifest, {name: given.pop(name) for name in tensors})
    options = replace(options, inputs={**source.get("inputs", {}), **kept, **given})
    if model is None or isinstance(model, (str, os.PathLike)):
        trusted = options.weights is not None
        model, options = _completed(source, model, options)

    from torch import nn

    from d2trace.capture.threshold.constant import final_holders
    from d2trace.capture.working_copy import working_copy
    from d2trace.models.handed_over import resolve
    from d2trace.models.info import INFO_ATTRIBUTE
    from d2trace.models.shortcuts import Shortcuts
    from d2trace.verify.detector.reference import Reference

    bare = isinstance(model, nn.Module) and not hasattr(model, INFO_ATTRIBUTE)
    config = source.get("config") if bare and config is None else config
    if is_hidden(config):
        raise _elsewhere("config=", config)
    model, info = resolve(model, config, options, may_augment=True)
    if manifest.part is None and any(spec.dtype == "uint8" for spec in manifest.inputs):
        info = replace(info, rule=replace(info.rule, ranges=None))
    if source.get("live") and not info.source.get("live"):  # a predictor may have had its own
        info = replace(info, rule=_as_exported(info.rule, manifest, source))
    recorded = source.get("weights_sha256")
    if not trusted and recorded and info.source.get("weights_sha256") != recorded:
        raise InputError(
            f"{source.get('weights') or 'the checkpoint'} has changed since the export\n"
            "  Pass the right file with --weights, or export again."
        )
    copy = working_copy(model, source.get("score_threshold"), bool(source.get("features")))
    for holder in final_holders(copy):  # a live model may have had another than its config's
        thresholds = manifest.thresholds
        holder.test_score_thresh = thresholds.get(
            "score", thresholds.get("fixed_score", holder.test_score_thresh)
        )
    if recorded := source.get("shortcuts"):
        (shortcuts := Shortcuts(**recorded)).change(copy)
        info = replace(info, rule=shortcuts.resizing(info.rule))
    info = replace(info, labels=manifest.labels, examples=(info.examples or {}) | examples)
    info = replace(info, further=Signature.of(manifest).further)
    return Reference(copy, info, bool(source.get("class_scores")))


def _as_exported(rule: Any, manifest: Manifest, source: dict[str, Any]) -> Any:
    stored = manifest.preprocessing
    fixed = stored.get("fixed_size") and tuple(stored["fixed_size"])
    kept = {key: stored[key] for key in ("channel_order", "min_size", "max_size") if key in stored}
    return rule if source.get("shortcuts") else replace(rule, **kept, fixed_size=fixed)


def _completed(
    source: dict[str, Any], config: Any, given: ModelOptions
) -> tuple[Any, ModelOptions]:
    """The config and options to build from: those given, and for the rest those recorded."""
    if config is None:
        if not (config := source.get("config")):
            raise InputError(
                "this artifact was exported from a live model\n  Pass its --config and --weights."
            )
        if is_hidden(config):
            raise _elsewhere("--config", config)
        if source.get("imports") and not given.imports:
            flags = " ".join(typed("--import", name) for name in source["imports"])
            raise InputError(f"this model needs your code\n  If you trust it, add: {flags}")
    is_run = isinstance(config, str | os.PathLike) and os.path.isdir(config)
    file = locate(os.fspath(config))[0] if is_run else config
    if config == source.get("config") or _same_file(file, source.get("config")):
        given = replace(given, overrides=[*source.get("overrides", []), *given.overrides])
    given = replace(given, without=given.without or source.get("without", ()))
    if given.weights is None and not given.random_weights:
        if not source.get("weights_sha256") and not source.get("random_weights"):
            raise InputError(
                "this artifact was exported from a model in memory, and no file is known to hold "
                "its weights\n  Pass the checkpoint of that moment with --weights."
            )
        weights = source.get("weights")
        if is_hidden(weights):
            weights = is_run and os.path.join(config, str(weights).removeprefix(HIDDEN))
            if not (weights and os.path.isfile(weights)):
                raise _elsewhere("--weights", source["weights"])
        is_random = bool(source.get("random_weights"))
        given = replace(given, weights=weights, random_weights=is_random)
    if not given.random_weights:
        given = replace(given, ema=bool(given.ema or source.get("ema")))
        if given.weights and "::" not in (weights := os.fspath(given.weights)):
            given = replace(given, weights=f"{weights}::plain")  # the choice was made at export
    return config, given


def _elsewhere(option: str, name: str) -> InputError:
    return InputError(
        f"this artifact was made from {name.removeprefix(HIDDEN)}, and does not say where that is\n"
        f"  Pass the file with {option}. To check without it, use --recorded."
    )


def _same_file(one: Any, other: Any) -> bool:
    if not (isinstance(one, (str, os.PathLike)) and isinstance(other, str)):
        return False
    one = os.path.abspath(one)
    return without_paths(one) == other if is_hidden(other) else one == os.path.abspath(other)
