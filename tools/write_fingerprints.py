#!/usr/bin/env python
"""Write the fingerprints by which d2trace tells what a fork of detectron2 has changed."""

import argparse
import ast
import subprocess
import textwrap
import warnings
from contextlib import suppress

from d2trace.models.config.upstream import PACKAGES, UPSTREAM, fingerprints


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", help="a clone of detectron2, with its history")
    git = ["git", "-C", parser.parse_args().repository]
    folders = [f"detectron2/{name}" for name in PACKAGES]
    log = [*git, "log", "--raw", "--no-abbrev", "--no-renames", "--format=", "--", *folders]
    changes = [line.split() for line in subprocess.check_output(log, text=True).splitlines()]
    versions = {one[3] for one in changes if one and one[-1].endswith(".py") and one[4] != "D"}
    marks: set[str] = set()
    warnings.simplefilter("ignore")
    for version in versions:
        source = subprocess.check_output([*git, "cat-file", "blob", version])
        with suppress(SyntaxError):
            marks.update(mark for _, mark in fingerprints(ast.parse(source)))
    UPSTREAM.write_text(textwrap.fill(" ".join(sorted(marks)), 100) + "\n")
    print(f"{len(marks)} functions in {len(versions)} versions of files")


if __name__ == "__main__":
    main()
