"""`manifest.json`: what an artifact holds, how it was made and what was checked."""

import hashlib
import json
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from d2trace import origins
from d2trace.errors import InputError

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
RECORD_NAME = "recorded.npz"  # eager's results, for `verify --recorded`
SEAL = "seal"  # the key that proves that d2trace wrote a manifest, and that nobody edited it
Side = tuple[int, bool]  # a branch's place in the list, and the outcome of its test
Test = tuple[Any, ...]  # a branch's `file`, and the four numbers of its `test`


@dataclass(frozen=True)
class Example:
    """What is kept of a further input's example: its shape, and a few of its values. `least` has
    the least length of each free axis, by its name."""

    shape: list[int]
    values: list[Any] = field(repr=False)
    least: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of the graph.

    `per` says what a row stands for: "detection", "segment", or "image" for whole-image tensors.
    `kind` says what it holds: "image", "box", "score", "class", "mask", "keypoints", "label map",
    "count", "vocabulary" or "plain". Only a further input has an `example`.
    """

    name: str
    dtype: str
    shape: list[int | str]
    per: str = "image"
    kind: str = "plain"
    example: Example | None = field(default=None, repr=False)

    def least(self, axis: int | str) -> int:
        return self.example.least.get(str(axis), 1) if self.example else 1


@dataclass(frozen=True)
class Labels:
    """Names and data set ids by class index. A list is empty where they are not known.

    In a panoptic map that has no list of segments, an id is `label_divisor` times the class, plus
    a number from 1 for a thing.
    """

    class_names: list[str] = field(default_factory=list)
    class_ids: list[int] = field(default_factory=list)
    semantic_names: list[str] = field(default_factory=list)
    keypoint_names: list[str] = field(default_factory=list)
    skeleton: list[list[int]] = field(default_factory=list)
    label_divisor: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        """Data sets also have numbers for names, and ids in quotes."""
        for name in ("class_names", "semantic_names", "keypoint_names"):
            object.__setattr__(self, name, [str(value) for value in getattr(self, name)])
        object.__setattr__(self, "class_ids", [int(value) for value in self.class_ids])
        object.__setattr__(self, "skeleton", [list(map(int, limb)) for limb in self.skeleton])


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
    notes: list[str] = field(default_factory=list)
    branches: list[dict[str, Any]] = field(default_factory=list)
    part: dict[str, Any] | None = None
    tuning: dict[str, Any] | None = None
    threshold_fixed_by: str | None = None
    threshold_only_filters: bool = False

    def write(self, folder: Path) -> None:
        """With no absolute path, since an artifact is handed to others."""
        content = asdict(self)
        for spec in (*content["inputs"], *content["outputs"]):
            if spec["example"] is None:
                del spec["example"]
        content["source"] = origins.shared(self.source)
        for key in ("notes", "verification", "tuning", "threshold_fixed_by"):
            content[key] = origins.without_paths(content[key])
        content[SEAL] = seal_of(json.loads(json.dumps(content)))
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        # A file name that is not UTF-8 becomes a JSON escape, and reads back the same.
        (folder / MANIFEST_NAME).write_text(text, encoding="utf-8", errors="backslashreplace")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Unknown keys are passed over: later releases may add some within a format version."""
        file = folder / MANIFEST_NAME
        if not file.is_file():
            raise InputError(_why_missing(folder))
        try:
            content = json.loads(file.read_bytes())
            version = content.get("format_version") if isinstance(content, dict) else None
            if type(version) is not int or version < 1:
                raise ValueError("it has no valid format_version")
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{file} has format version {version}, and this d2trace reads up to "
                    f"{FORMAT_VERSION}\n  Upgrade d2trace, or export again with this one."
                )
            manifest = _parse(content, cls, "manifest")
            manifest._check()
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{file} is not a usable d2trace manifest: {error}\n"
                "  Copy the whole folder again, or export again."
            ) from error
        return manifest

    def _check(self) -> None:
        if self.batch is not None and self.batch < 1:
            raise ValueError("batch must be 1 or more")
        if self.static is not None and (len(self.static) != 2 or min(self.static) < 1):
            raise ValueError("static must be a height and a width")
        for spec in self.outputs:
            if spec.per not in ("image", "detection", "segment"):
                raise ValueError(f"output {spec.name} is per {spec.per!r}")
        for spec in self.inputs:
            if (kept := spec.example) and not (kept.values and len(kept.shape) == len(spec.shape)):
                raise ValueError(f"the example of input {spec.name} does not fit it")
        for name in self.checksums:
            if name in ("", "..") or Path(name).name != name:
                raise ValueError(f"checksums names {name!r}, which is not a file in the folder")


def seal_of(content: dict[str, Any]) -> str:
    """Of what a manifest says, however its text is laid out."""
    rest = {key: value for key, value in content.items() if key != SEAL}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _why_missing(folder: Path) -> str:
    if folder.is_file():
        return f"{folder} is a file, and an artifact is a folder\n  Pass the folder that holds it."
    cause = f"holds no {MANIFEST_NAME}" if folder.is_dir() else "does not exist"
    return f"{folder} {cause}\n  Pass the --output folder of `d2trace trace`."


def _parse(value: Any, kind: Any, where: str) -> Any:
    """`value`, read from JSON, as the annotation `kind`. ValueError if it is something else."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any or type(value) is kind or (kind is float and type(value) is int):
        return value
    if origin is UnionType:
        for option in arguments:
            if type(value) is (dict if is_dataclass(option) else get_origin(option) or option):
                return _parse(value, option, where)
    elif origin is list and isinstance(value, list):
        return [_parse(item, arguments[0], f"{where}[{i}]") for i, item in enumerate(value)]
    elif origin is dict and isinstance(value, dict):
        return {key: _parse(item, arguments[1], f"{where}.{key}") for key, item in value.items()}
    elif isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        parsed = {}
        for entry in fields(kind):
            if entry.name in value:
                parsed[entry.name] = _parse(value[entry.name], entry.type, f"{where}.{entry.name}")
            elif entry.default is MISSING and entry.default_factory is MISSING:
                raise ValueError(f"{where}.{entry.name} is missing")
        return kind(**parsed)
    raise ValueError(f"{where} cannot be {json.dumps(value)[:60]}")
