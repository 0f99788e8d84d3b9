"""Reads the pages of the manual. tests/test_docs.py says what the markers mean."""

import re
import textwrap
from dataclasses import dataclass

from tests.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
_BLOCK = re.compile(
    r"^(?:[ >]*<!-- (?P<marker>not run|tested in|given):(?P<note>(?:(?!-->).)*)-->\s*?\n)?"
    r"[ >]*(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n(?P<code>.*?)^[ >]*(?P=fence)$",
    re.DOTALL | re.MULTILINE,
)
_LINK = re.compile(r'\]\(([^)\s]+)|(?:src|href)="([^"]+)"|^\[[^\]]+\]: (\S+)', re.MULTILINE)
_NUMBER = r"\d+(?:\.\d*)?(?:e-?\d+)?"


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    code: str
    marker: str | None
    note: str

    @property
    def is_run(self):
        return self.language in ("sh", "python") and self.marker in (None, "given")

    @property
    def is_output(self):
        return self.language == "text" and self.marker is None

    @property
    def script(self):
        return f"{self.note}\n{self.code}" if self.marker == "given" else self.code

    @property
    def commands(self):
        lines = self.script.replace("\\\n", " ").splitlines()
        parts = (part.strip() for line in lines for part in re.split(r"&&|&$", line))
        return [part for part in parts if part and not part.startswith("#")]


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for found in _BLOCK.finditer(text):
        line = text.count("\n", 0, found.start("fence")) + 1
        code, note = textwrap.dedent(found["code"]), (found["note"] or "").strip()
        yield Block(f"{page.name}:{line}", found["language"], code, found["marker"], note)


def prose_of(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))


def local_links(page):
    """Each as its file and its anchor."""
    for link in map("".join, _LINK.findall(prose_of(page))):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            yield page.parent / path if path else page, anchor


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def lines_not_in(output, shown):
    """Numbers and spacing differ from run to run, and "..." stands for anything."""

    def plain(text):
        return re.sub(r"[ \t]", "", re.sub(_NUMBER, "0", text))

    def pattern(line):
        return ".*".join(re.escape(plain(piece)) for piece in line.split("..."))

    return [line for line in shown.splitlines() if not re.search(pattern(line), plain(output))]
