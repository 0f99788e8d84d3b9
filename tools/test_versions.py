#!/usr/bin/env python
"""Run the tracing tests on several torch releases, each in its own conda-forge environment."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# torch release -> what its detectron2 build needs beside it
PINS = {
    "1.13": ["python=3.10", "pillow<10", "numpy<2", "mkl<2024.1"],
    "2.1": ["python=3.10", "numpy<2"],
    "2.5": ["python=3.10"],
    "2.8": ["python=3.12"],
    "2.10": ["python=3.12"],
}
SYMBOLIC_TESTS = ["tests/tracing", "tests/symbolic"]
CAPTURE_TESTS = ["tests/capture/test_versions.py", "tests/capture/test_torch_private.py"]


def environment(version: str) -> Path:
    """The Python of this release's environment, which is created on first use."""
    prefix = ROOT / f".conda-{version}"
    ready = prefix / ".ready"  # Absent after an interrupted install.
    if not ready.exists():
        tool = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
        if tool is None:
            sys.exit("error: this needs micromamba, mamba or conda on the PATH")
        packages = [f"pytorch={version}.*=cpu*", "detectron2=0.6=cpu*", "torchvision=*=cpu*"]
        packages += ["setuptools<80", "pytest", "safetensors", *PINS[version]]
        channel = ["--override-channels", "--channel", "conda-forge"]
        command = [tool, "create", "--yes", "--quiet", "--prefix", str(prefix), *channel]
        subprocess.run([*command, *packages], check=True, stdout=sys.stderr)
        ready.touch()
    return prefix / "bin" / "python"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", metavar="VERSION", help=f"of {', '.join(PINS)}")
    parser.add_argument("--create-only", action="store_true", help="run no tests")
    parser.add_argument("--no-capture", action="store_true", help="leave out whole-model capture")
    args = parser.parse_args()
    if unknown := set(args.versions) - set(PINS):
        parser.error(f"no environment for {', '.join(unknown)}; choose from {', '.join(PINS)}")

    failed = False
    for version in args.versions or PINS:
        print(f"torch {version}", file=sys.stderr)
        try:
            python = environment(version)
        except subprocess.CalledProcessError:
            print(f"torch {version}: the environment could not be created", flush=True)
            failed = True
            continue
        if args.create_only:
            continue
        suites = {"symbolic tracing": SYMBOLIC_TESTS}
        if version in ("2.8", "2.10") and not args.no_capture:
            suites["whole-model capture"] = [*CAPTURE_TESTS, "-m", "slow or not slow"]
        for name, paths in suites.items():
            status = subprocess.call(
                [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *paths],
                cwd=ROOT,
                env={**os.environ, "PYTHONPATH": str(ROOT)},
                stdout=sys.stderr,
            )
            print(f"torch {version}, {name}: {'FAILED' if status else 'passed'}", flush=True)
            failed |= status != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
