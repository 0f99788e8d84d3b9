"""Names that libraries have dropped and that projects still import. Each is back for that long."""

import collections
import collections.abc
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from d2trace.models.config.placeholders import unusable

_FILTERS = {"LINEAR": "BILINEAR", "CUBIC": "BICUBIC", "ANTIALIAS": "LANCZOS"}
_KINDS = ("Callable", "Iterable", "Mapping", "MutableMapping", "Sequence")


@contextmanager
def old_names_back() -> Iterator[None]:
    added = [(space, name, v) for space, names in _dropped() for name, v in names.items()]
    added = [(space, name, value) for space, name, value in added if name not in space]
    for space, name, value in added:
        space[name] = value
    try:
        yield
    finally:
        for space, name, value in added:
            if space.get(name) is value:
                del space[name]


def _dropped() -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each was only another name for its value; or served versions that are long gone."""
    import numpy as np
    import torchvision.ops.misc
    from PIL import Image

    yield vars(Image), {old: Image.Resampling[new] for old, new in _FILTERS.items()}
    yield vars(np), {kind.__name__: kind for kind in (int, float, object)}
    yield vars(collections), {name: getattr(collections.abc, name) for name in _KINDS}
    six = ModuleType("torch._six")
    vars(six).update(inf=math.inf, string_classes=(str, bytes), container_abcs=collections.abc)
    yield sys.modules, {six.__name__: six}
    # DETR, and all who took over its helpers, read torchvision "0.2x" as older than 0.7.
    for home, name in (
        (torchvision.ops, "_new_empty_tensor"),
        (torchvision.ops.misc, "_output_size"),
    ):
        yield vars(home), {name: unusable(home.__name__, name)}
