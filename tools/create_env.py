#!/usr/bin/env python3
"""Create or update the conda environment of environment.yml. Needs only Python.

It uses micromamba, mamba or conda if one is installed, and otherwise py-rattler from PyPI.
"""

from __future__ import annotations

import argparse
import asyncio
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from importlib.util import find_spec
from pathlib import Path

ENVIRONMENT = Path(__file__).resolve().parents[1] / "environment.yml"
CONDA_TOOLS = ("micromamba", "mamba", "conda")
RATTLER = "py-rattler>=0.15,<1"


def read_list(file: Path, section: str) -> list[str]:
    """One top-level list of the file. PyYAML may not be installed yet."""
    text = re.sub(r"#.*", "", file.read_text(encoding="utf-8"))
    (block,) = re.findall(rf"^{section}:(.*?)(?=^\S|\Z)", text, re.M | re.S)
    return re.findall(r"^\s+- +(\S+)", block, re.M)


def install_with_conda(tool: str, prefix: Path, channels: list[str], specs: list[str]) -> None:
    action = "install" if (prefix / "conda-meta").is_dir() else "create"
    sources = [word for channel in channels for word in ("--channel", channel)]
    options = ["--yes", "--quiet", "--prefix", str(prefix), "--override-channels", *sources]
    subprocess.run([tool, action, *options, *specs], check=True)


def install_with_rattler(prefix: Path, channels: list[str], specs: list[str]) -> None:
    import rattler

    # rattler's strict parser wants conda's name=version=build as "name version.* build".
    specs = [re.sub(r"=([\d.*]+)=", r" \1.* ", spec).replace("*.*", "*") for spec in specs]
    specs = [re.sub(r"(?<=\w)=([\d.]+)$", r" \1.*", spec) for spec in specs]

    async def solve_and_install() -> None:
        records = await rattler.solve(
            channels, specs, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=sys.stderr.isatty())

    asyncio.run(solve_and_install())


def rerun_with_rattler(prefix: Path, file: Path) -> None:
    """py-rattler goes in a throwaway venv, which leaves the user's Python as it was."""
    with tempfile.TemporaryDirectory() as folder:
        has_pip = find_spec("pip") is not None
        venv.create(folder, system_site_packages=has_pip, with_pip=not has_pip, symlinks=True)
        python = str(Path(folder, "bin", "python"))
        subprocess.run([python, "-m", "pip", "install", "--quiet", RATTLER], check=True)
        options = ["--with", "rattler", "--file", str(file)]
        subprocess.run([python, __file__, str(prefix), *options], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="the environment's folder")
    parser.add_argument(
        "--with", dest="tool", choices=[*CONDA_TOOLS, "rattler"], help="default: the first found"
    )
    parser.add_argument("--file", type=Path, default=ENVIRONMENT, help="another environment file")
    args = parser.parse_args()
    prefix = args.prefix.resolve()
    tool = args.tool or next(filter(shutil.which, CONDA_TOOLS), "rattler")
    channels, specs = read_list(args.file, "channels"), read_list(args.file, "dependencies")
    try:
        if tool == "rattler" and find_spec("rattler") is None:
            rerun_with_rattler(prefix, args.file)
            return 0
        print(f"Installing {args.file.name} in {prefix} with {tool}", file=sys.stderr)
        if tool == "rattler":
            install_with_rattler(prefix, channels, specs)
        else:
            install_with_conda(tool, prefix, channels, specs)
    except (subprocess.CalledProcessError, OSError) as error:
        print(f"error: {error}\n  To use your own environment: make PYTHON=...", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
