"""Rebuilds the eager model that an artifact was made from, for `verify` and `bench`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from d2trace.cli.model_options import model_from_arguments
from d2trace.errors import InputError
from d2trace.manifest import Manifest

if TYPE_CHECKING:
    from d2trace.verify.reference import Reference


def reference_for(args: argparse.Namespace, manifest: Manifest) -> "Reference":
    """What the command line leaves out comes from the manifest, except code to import."""
    source = manifest.source
    given = argparse.Namespace(**vars(args))
    if args.config is None:
        if not source.get("config"):
            raise InputError(
                "this artifact was exported from a live model\n  Pass its --config and --weights."
            )
        code = [*source.get("imports", [])]
        if code and not args.imports:
            flags = " ".join(f"--import {name}" for name in code)
            raise InputError(f"this model needs your code\n  If you trust it, add: {flags}")
        if _is_own_python_file(source["config"]):
            raise InputError(
                "this model's config is Python code\n"
                f"  If you trust it, add: --config {source['config']}"
            )
        given.config = source["config"]
    if given.config == source.get("config"):
        given.overrides = [*source.get("overrides", []), *args.overrides]
    if args.weights is None and not args.random_weights:
        given.weights, given.random_weights = (
            source.get("weights"),
            bool(source.get("random_weights")),
        )

    from d2trace.capture.working_copy import working_copy
    from d2trace.verify.reference import Reference

    model = model_from_arguments(given)
    recorded, used = source.get("weights_sha256"), model.d2trace_info.source.get("weights_sha256")
    if args.weights is None and recorded and used != recorded:
        raise InputError(
            f"{given.weights or 'the checkpoint'} has changed since the export\n"
            "  Pass the right file with --weights, or export again."
        )
    threshold = manifest.thresholds.get("score")
    return Reference(working_copy(model, threshold, bool(source.get("features"))))


def _is_own_python_file(config: object) -> bool:
    return isinstance(config, str) and config.endswith(".py") and Path(config).is_file()
