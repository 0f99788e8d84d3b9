"""Speeds up `torch.export.load`, through private parts of torch."""

import typing
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from torch._export.serde.serialize import GraphModuleDeserializer

from d2trace.torch_export.fake_kernels import direct_shape_rules
from d2trace.tracing.patcher import Patcher, unpatched


@contextmanager
def reading_quickly() -> Iterator[None]:
    """For one file. The reader works out a symbolic tensor for each node, an expression for each
    size and its schema's types for each value, and few of them differ."""

    def once(owner: Any, name: str, key_of: Callable[..., Hashable]) -> None:
        stock, known = unpatched(getattr(owner, name)), {}

        def remembering(*args: Any, **kwargs: Any) -> Any:
            if (key := key_of(*args, **kwargs)) not in known:
                known[key] = stock(*args, **kwargs)
            return known[key]

        patcher.patch(owner, name, remembering)

    reader = GraphModuleDeserializer
    with Patcher() as patcher, direct_shape_rules():  # torch 2.8 needs the rules to read sizes too
        once(reader, "deserialize_tensor_meta", lambda _, meta: repr(meta))
        once(reader, "_parse_sym_expr", lambda self, text, hint=None: (self, text, hint))
        once(typing, "get_type_hints", lambda owner, *args, **options: (owner, *options))
        yield
