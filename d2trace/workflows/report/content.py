"""What a report holds. All of it is plain text, which the page escapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from d2trace.errors import D2TraceError
from d2trace.manifest import Manifest

ORIGINAL, EXPORT = "the original", "the export"


@dataclass(frozen=True)
class Table:
    """The columns from `figures_from` on hold numbers. Without `headers`, it lists facts."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures_from: int | None = None


@dataclass(frozen=True)
class Picture:
    caption: str
    content: bytes
    kind: str = "jpeg"


@dataclass(frozen=True)
class Pair:
    """Two results on one image. `marks` describe the numbered places in the pictures."""

    title: str
    summary: str
    marks: Sequence[str]
    pictures: Sequence[Picture]
    differs: bool


Block = str | list[str] | Table | Picture | Pair  # a paragraph, a list, ...


@dataclass
class Report:
    """Each step of a command adds what it knows. `outcome` is the verdict of a measurement or a
    search, which goes before that of a verification."""

    name: str
    manifests: dict[str, Manifest] = field(default_factory=dict)
    verification: dict[str, Any] | None = None  # of this run, as far as it came
    error: D2TraceError | None = None
    outcome: str = ""
    speed_in_words: str = ""
    pictures: list[Block] = field(default_factory=list)
    accuracy: list[Block] = field(default_factory=list)
    speed: list[Block] = field(default_factory=list)
    candidates: list[Block] = field(default_factory=list)


def figure(value: float | None, digits: int = 1, unit: str = "") -> str:
    return "–" if value is None else f"{round(value, digits) + 0:,.{digits}f}{unit}"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}".rstrip(".") + "."
