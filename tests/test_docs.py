"""The manual says what the product does.

A page's `sh` and `python` blocks run in order, as a slow test. They start with the files of GIVEN,
which docs/guides/deploy.md makes. A `text` block is output, and must be in what the page printed
since the last one. To change that, put one of these on the line above the block's fence:

    <!-- not run: it needs a GPU -->
    <!-- tested in: tests/clients/test_cpp.py -->
    <!-- given: code that runs first, and that readers do not see -->
"""

import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys

import pytest

import d2trace
from d2trace.cli.main import COMMANDS, parser_for
from tests.manual import PAGES, anchors_of, blocks_of, lines_not_in, local_links, prose_of
from tests.paths import ROOT

README, FIRST_GUIDE = ROOT / "README.md", ROOT / "docs/guides/deploy.md"
GIVEN = ("output", "data", "out/model", "photo.png")
# Not pip or make: an example must not change the environment, or start the tests again.
PROGRAMS = ("d2trace", "python", "mkdir", "cp", "curl")
CUT = "--- the page shows output here ---"
HOW = (
    "Mend it, or put `<!-- not run: THE REASON -->` on the line above it. "
    "The first lines of tests/test_docs.py have the other markers."
)


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.stem)


def as_python(block):
    if block.is_output:
        return f"print({CUT!r})"
    if not block.is_run:
        return ""
    if block.language == "python":
        return block.script
    # A server gets a free port in place of 8000, and ends with its block.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = re.sub(r"(--port |127\.0\.0\.1:)8000", rf"\g<1>{port}", block.script)
    script = f"trap 'for job in $(jobs -p); do kill $job; done; wait' EXIT\n{script}"
    return f"__import__('subprocess').run({['bash', '-ec', script]!r}, check=True)"


def run(page, folder):
    """As one program of its own: examples register data sets, and d2trace reads their source."""
    for name in ("configs", "d2trace", "datasets", "tools"):
        (folder / name).symlink_to(ROOT / name)
    (command := folder / "bin/d2trace").parent.mkdir()
    command.write_text('#!/bin/sh\nexec python -m d2trace "$@"\n')
    command.chmod(0o755)
    blocks = list(blocks_of(page))
    (folder / "page.py").write_text("\n".join(map(as_python, blocks)), encoding="utf-8")
    path = [str(command.parent), os.path.dirname(sys.executable), os.environ["PATH"]]
    env = {"PATH": os.pathsep.join(path), "D2TRACE_CACHE": "cache", "no_proxy": "127.0.0.1"}
    with (log := folder / "printed.txt").open("w") as file:
        options = {"cwd": folder, "env": os.environ | env, "stdout": file, "stderr": file}
        status = subprocess.call([sys.executable, "-u", "page.py"], **options)
    printed = log.read_text(encoding="utf-8")
    assert status == 0, f"{printed[-3000:]}\n{HOW}"
    for block, output in zip((one for one in blocks if one.is_output), printed.split(CUT)):
        assert not lines_not_in(output, block.code), f"{block.place}, in:\n{output}"


@pytest.fixture(scope="module")
def after_the_first_guide(tmp_path_factory):
    run(FIRST_GUIDE, folder := tmp_path_factory.mktemp("given"))
    return folder


@pytest.mark.slow
@each(page for page in PAGES if page != FIRST_GUIDE and any(one.is_run for one in blocks_of(page)))
def test_the_examples_run_and_print_what_is_shown(page, after_the_first_guide, tmp_path):
    for name in GIVEN if page != README else ():
        source = after_the_first_guide / name
        (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / name)
    run(page, tmp_path)


def problem_with(block, before):
    if block.marker == "not run":
        return None if block.note else "gives no reason"
    if block.marker == "tested in":
        is_test = re.fullmatch(r"tests/.*test_\w+\.py", block.note) and (ROOT / block.note).exists()
        return None if is_test else f"names {block.note}, which is no file of tests"
    if block.language == "sh":
        others = {command.split()[0] for command in block.commands} - set(PROGRAMS)
        return f"uses {sorted(others)}, which the tests do not run" if others else None
    if block.language == "text":
        return None if before and before.is_run else "is output, and follows no block that runs"
    if block.language == "python":
        compile(block.script, block.place, "exec")
    elif block.language == "json":
        assert all(map(json.loads, re.split(r"\n(?=\{)", block.code)))
    elif block.language != "mermaid":
        return "is not sh, python, text, json or mermaid"
    return None


def problems_of(page):
    blocks = list(blocks_of(page))
    problems = ((one, problem_with(one, before)) for one, before in zip(blocks, [None, *blocks]))
    return [f"the block at {block.place} {problem}" for block, problem in problems if problem]


@each(PAGES)
def test_every_block_is_run_or_says_why_not(page):
    assert not (problems := problems_of(page)), "\n".join([*problems, HOW])
    stray = re.findall(r"```|~~~|<!-- (?:not run|tested in|given).*", prose_of(page))
    assert not stray, "a fence is not closed, or a marker is not right above one"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("```sh\nd2trace --version && pip install .\n```", "uses ['pip']"),
        ("- in a list:\n\n  ~~~sh\n  make test\n  ~~~", "page.md:3 uses ['make']"),
        ("```bash\nd2trace --version\n```", "is not sh"),
        ("<!-- not run: -->\n```sh\nmake\n```", "no reason"),
        ("<!-- tested in: tests/test_gone.py -->\n```sh\nmake\n```", "no file of tests"),
        ("<!-- not run: it is slow -->\n```sh\nmake\n```\n```text\nok\n```", "follows no block"),
    ],
)
def test_a_block_that_nothing_runs_is_found(text, problem, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    (found,) = problems_of(page)
    assert problem in found


def test_shown_output_may_differ_only_in_numbers_and_spacing():
    shown = "wrote a.onnx (2.3 MB) ... 4e-05 px\nwrote a.pt2"
    assert lines_not_in("wrote  a.onnx (12 MB) within 0.1 px", shown) == ["wrote a.pt2"]


def test_every_command_in_the_docs_parses():
    blocks = [block for page in PAGES for block in blocks_of(page) if block.language == "sh"]
    lines = [line for block in blocks for line in block.commands if line.startswith("d2trace ")]
    assert len(lines) > 25
    for _, name, *words in (shlex.split(line, comments=True) for line in lines):
        parser_for(name).parse_intermixed_args(words + ["--config", "x"] * (name == "trace"))


@each(PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in local_links(page):
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_readme_leads_to_every_page():
    linked = {target.resolve() for target, _ in local_links(README)}
    assert not {page for page in PAGES if page != README and page.resolve() not in linked}


def test_the_reference_is_current_and_whole():
    for file, text in runpy.run_path(str(ROOT / "tools/write_reference.py"))["pages"]().items():
        assert file.read_text() == text, "run tools/write_reference.py"
    assert all(getattr(d2trace, name).__doc__ for name in d2trace.__all__)
    assert all(option.help for name in COMMANDS for option in parser_for(name)._actions)


def test_trace_model_py_is_the_trace_command(tmp_path):
    command = [sys.executable, ROOT / "tools/trace_model.py", "--config", "demo"]
    subprocess.run([*command, "--part", "roi_heads.box_head"], cwd=tmp_path, check=True)
    assert (tmp_path / "out/roi_heads.box_head.pt").stat().st_size > 100_000
