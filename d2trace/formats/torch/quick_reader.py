"""Speeds up `torch.export.load`, through private parts of torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._export.serde.serialize import GraphModuleDeserializer

from d2trace.torch_export.fake_kernels import direct_shape_rules
from d2trace.tracing.patcher import Patcher, unpatched


@contextmanager
def reading_quickly() -> Iterator[None]:
    """For one file. Most of the reader's time goes into a symbolic tensor for each node, and few
    of them differ."""
    stock, described = unpatched(GraphModuleDeserializer.deserialize_tensor_meta), {}

    def describe_once(reader: Any, meta: Any) -> Any:
        key = repr(meta)
        if key not in described:
            described[key] = stock(reader, meta)
        return described[key]

    with Patcher() as patcher, direct_shape_rules():  # torch 2.8 needs the rules to read sizes too
        patcher.patch(GraphModuleDeserializer, "deserialize_tensor_meta", describe_once)
        yield
