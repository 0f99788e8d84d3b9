"""`manifest.json`: what an artifact holds, how it was made and what was checked."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of the graph.

    `per` says what a row stands for: "detection", "segment", or "image" for whole-image tensors.
    """

    name: str
    dtype: str
    shape: list[int | str]
    per: str = "image"


@dataclass(frozen=True)
class Labels:
    """Names and data set ids by class index. A list is empty where they are not known."""

    class_names: list[str] = field(default_factory=list)
    class_ids: list[int] = field(default_factory=list)
    semantic_names: list[str] = field(default_factory=list)
    keypoint_names: list[str] = field(default_factory=list)
    skeleton: list[list[int]] = field(default_factory=list)


@dataclass
class Manifest:
    format: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    labels: Labels = field(default_factory=Labels)
    precision: str = "fp32"
    batch: int | None = None
    static: list[int] | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)
    source: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    rewrites: list[str] = field(default_factory=list)
    passes: list[str] = field(default_factory=list)
    load_passes: list[str] = field(default_factory=list)
    checksums: dict[str, str] = field(default_factory=dict)
    verification: dict[str, Any] | None = None
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        text = json.dumps(asdict(self), indent=2, ensure_ascii=False)
        (folder / MANIFEST_NAME).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        fields = json.loads((folder / MANIFEST_NAME).read_text(encoding="utf-8"))
        for key in ("inputs", "outputs"):
            fields[key] = [TensorSpec(**spec) for spec in fields[key]]
        fields["labels"] = Labels(**fields["labels"])
        return cls(**fields)
