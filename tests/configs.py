"""Reads a config with the keywords that users give."""

from d2trace.models import build
from d2trace.models.config import loading
from d2trace.settings import ModelOptions


def describe(config, overrides=(), imports=(), *, own_weights=False, **options):
    options = ModelOptions(overrides=overrides, imports=imports, **options)
    return build.describe(config, options, own_weights)


def load_config(config, overrides=(), **options):
    return loading.load_config(config, ModelOptions(overrides=overrides, **options))
