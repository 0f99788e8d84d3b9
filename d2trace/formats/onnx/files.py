"""Writes an ONNX model. Weights too large for the file itself go into `NAME.data` beside it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

_MOST_BYTES = 2**31 - 2**26  # what protobuf can hold, less room for the nodes


def needs_external_data(model: ir.Model) -> bool:
    stored = (value for graph in model.graphs() for value in graph.initializers.values())
    return sum(value.const_value.nbytes for value in stored) > _MOST_BYTES


def write_file(model: ir.Model, path: Path) -> None:
    ir.save(model, path, external_data=f"{path.name}.data" if needs_external_data(model) else None)


@contextmanager
def temporary_file(model: ir.Model, folder: Path) -> Iterator[Path]:
    """For a tool that reads ONNX. It lies under `folder`, whose disk has room for a model."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_file(model, path := Path(scratch, "model.onnx"))
        yield path
