"""Keeps a manifest, which anyone may have written, from choosing code for its reader to run."""

import os
import re
from typing import Any

from d2trace.errors import InputError
from d2trace.models.zoo import locate
from d2trace.origins import is_hidden, recalled
from d2trace.shell import typed

# A LazyConfig calls its `_target_`. Braces make a section or copy one, and escapes can spell them.
_MAY_NAME_CODE = re.compile(r"_target_|[{\\]")


def check_recorded_source(source: dict[str, Any], model: Any, trust_code: bool) -> None:
    """Before the model of `source` is built again. `model` is the user's own choice."""
    if not (model is None or isinstance(model, str | os.PathLike)):
        return
    source = recalled(source)
    config = source.get("config") if model is None else os.fspath(model)
    if not isinstance(config, str) or is_hidden(config):
        return
    file, name = locate(config)
    if file.suffix.lower() != ".py":
        return
    if model is None and name is None:
        words = ["--config", str(file)]
        words += [word for one in source.get("imports", ()) for word in ("--import", one)]
        raise InputError(
            f"this model's config is Python code\n  If you trust it, add: {typed(*words)}"
        )
    for override in () if trust_code else source.get("overrides", ()):
        if _MAY_NAME_CODE.search(str(override)):
            raise InputError(
                f"this artifact was made with the override {override}, which can run code\n"
                "  If you trust its maker, add --trust-code."
            )
