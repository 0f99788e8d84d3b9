"""The manual says what the product does."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import d2trace
from d2trace.cli.main import COMMANDS, parser_for

ROOT = Path(__file__).parents[1]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]
PAGES = [*GUIDES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run.*?-->\n)?```(sh|python)\n(.*?)```", re.DOTALL)


def runnable(page):
    return [(kind, code) for skip, kind, code in BLOCK.findall(page.read_text()) if not skip]


@pytest.mark.slow
@pytest.mark.parametrize("page", filter(runnable, GUIDES), ids=lambda page: page.stem)
def test_the_commands_and_code_of_a_guide_run(page, tmp_path, monkeypatch):
    for name in ("configs", "d2trace", "datasets", "tools"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {}
    for kind, code in runnable(page):
        if kind == "python":
            exec(code, names)
        else:
            script = f'd2trace() {{ python -m d2trace "$@"; }}\n{code}'
            subprocess.run(["sh", "-ec", script], check=True)


def test_every_command_in_the_docs_parses():
    text = "".join(code for page in PAGES for *_, code in BLOCK.findall(page.read_text()))
    lines = re.findall(r"^d2trace .*", text.replace("\\\n", " "), re.MULTILINE)
    assert len(lines) > 25
    for _, name, *words in (shlex.split(line, comments=True) for line in lines):
        parser_for(name).parse_intermixed_args(words + ["--config", "x"] * (name == "trace"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / path if path else page).exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_reference_is_current_and_whole():
    for file, text in runpy.run_path(str(ROOT / "tools/write_reference.py"))["pages"]().items():
        assert file.read_text() == text, "run tools/write_reference.py"
    assert all(getattr(d2trace, name).__doc__ for name in d2trace.__all__)
    assert all(option.help for name in COMMANDS for option in parser_for(name)._actions)


def test_trace_model_py_is_the_trace_command(tmp_path):
    command = [sys.executable, ROOT / "tools/trace_model.py", "--config", "demo"]
    subprocess.run([*command, "--part", "roi_heads.box_head"], cwd=tmp_path, check=True)
    assert (tmp_path / "out/roi_heads.box_head.pt").stat().st_size > 100_000
