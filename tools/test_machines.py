#!/usr/bin/env python
"""Run what needs no detectron2 on Windows under Wine, and on 64-bit ARM under qemu.

Run it on x86-64 Debian or Ubuntu, with a Python that has detectron2: it exports the artifacts.
Each machine is set up on first use, in .conda-windows/ and .conda-arm/.
"""

import argparse
import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

PYTHON = "3.12"
EXTRAS = ("onnxruntime", "serve", "video")
TESTS = ["tests/cli/test_without_detectron2.py", "tests/cli/test_videos.py"]
# These run the model too often for qemu. They are about files, whose rules differ only on Windows.
FILE_TESTS = ["tests/cli/test_predict.py", "tests/runtime/bulk/test_label_maps.py"]
CLASS_NAMES = ["круг", "正方形", "triángulo"]
# Of a Cortex-A72, as in a Raspberry Pi 4. ONNX Runtime reads it, and would get the host's.
CPU_INFO = """processor\t: {}
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""


@dataclass(frozen=True)
class Machine:
    """`finish` gets the folder of its Python, and writes the script that starts it."""

    programs: list[str]
    debian_packages: list[str]
    conda_platform: str
    conda_packages: list[str]
    wheel_platforms: list[str]
    wheels: list[str]
    site: str
    finish: Callable[[Path, Path], None]
    tests: list[str]


def finish_windows(prefix: Path, script: Path) -> None:
    # Wine 8 lacks what these two need, and Python has a way round each.
    (prefix / "DLLs" / "_wmi.pyd").unlink()
    (prefix / "Lib" / "sitecustomize.py").write_text("import _winapi\ndel _winapi.CopyFile2\n")
    # Wheels that are written in Rust want this library, for a function that has an older name too.
    (exports := prefix / "random.def").write_text(
        "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"
    )
    link = ["ld", "-m", "i386pep", "--shared", "--entry", "0", str(exports)]
    subprocess.run([*link, "-o", str(prefix / "bcryptprimitives.dll")], check=True)
    settings = {
        "WINEPREFIX": str(prefix / "wine"),
        "WINEDEBUG": "-all",
        # Microsoft's own C library; no offer to install .NET or a browser, and no debugger.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe=",
        "LC_ALL": "C.UTF-8",  # for the names of files; Windows' own code page stays 1252
    }
    wine = ["env", *(f"{name}={value}" for name, value in settings.items()), "wine"]
    subprocess.run([*wine, "winecfg", "-v", "win10"], check=True)
    write_script(script, shlex.join([*wine, str(prefix / "python.exe")]))


def finish_arm(prefix: Path, script: Path) -> None:
    sysroot = prefix / "aarch64-conda-linux-gnu" / "sysroot"
    (sysroot / "proc").mkdir(exist_ok=True)
    (sysroot / "proc" / "cpuinfo").write_text(
        "".join(map(CPU_INFO.format, range(os.cpu_count() or 1)))
    )
    # With -0 Python takes the script for itself, so the processes that it starts are emulated too.
    qemu = ["qemu-aarch64-static", "-cpu", "cortex-a72", "-L", str(sysroot), "-0", str(script)]
    write_script(script, shlex.join([*qemu, str(prefix / "bin" / f"python{PYTHON}")]))


def write_script(script: Path, command: str) -> None:
    script.parent.mkdir(exist_ok=True)
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)


MACHINES = {
    "windows": Machine(
        programs=["wine", "ld"],
        debian_packages=["wine", "wine64", "binutils"],
        conda_platform="win-64",
        conda_packages=[],
        wheel_platforms=["win_amd64"],
        wheels=["colorama", "psutil"],  # pip reads a requirement's conditions by the host
        site="Lib/site-packages",
        finish=finish_windows,
        tests=[*TESTS, *FILE_TESTS],
    ),
    "arm": Machine(
        programs=["qemu-aarch64-static"],
        debian_packages=["qemu-user-static"],
        conda_platform="linux-aarch64",
        conda_packages=["sysroot_linux-aarch64=2.28", "libstdcxx"],
        wheel_platforms=[f"manylinux_2_{minor}_aarch64" for minor in range(28, 16, -1)],
        wheels=[],
        site=f"lib/python{PYTHON}/site-packages",
        finish=finish_arm,
        tests=TESTS,
    ),
}


def requirements() -> list[str]:
    """What a user's `pip install ".[onnxruntime,serve,video]"` brings."""
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(ROOT / "setup.py"))
    given = setup.call_args.kwargs
    extras = (one for name in EXTRAS for one in given["extras_require"][name])
    return [one for one in (*given["install_requires"], *extras) if ";" not in one]


def install_emulator(machine: Machine) -> None:
    if all(map(shutil.which, machine.programs)):
        return
    install = ["apt-get", "install", "--yes", "--no-install-recommends", *machine.debian_packages]
    if os.geteuid() != 0:
        sys.exit(
            f"error: this needs {' and '.join(machine.programs)}\n  Run: sudo {shlex.join(install)}"
        )
    quietly = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    for command in (["apt-get", "update"], install):
        subprocess.run(command, check=True, env=quietly, stdout=sys.stderr)


def python_of(name: str) -> Path:
    """A script that starts this machine's Python, which is set up anew if its packages changed."""
    install_emulator(machine := MACHINES[name])
    prefix, wheels = ROOT / f".conda-{name}", [*requirements(), *machine.wheels, "pytest"]
    script, ready, wanted = prefix / "bin" / "emulated", prefix / ".ready", f"{prefix} {wheels}"
    if ready.exists() and ready.read_text() == wanted:
        return script
    tool = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if tool is None:
        sys.exit("error: this needs micromamba, mamba or conda on the PATH")
    shutil.rmtree(prefix, ignore_errors=True)
    create = [tool, "create", "--yes", "--quiet", "--prefix", str(prefix)]
    create += ["--platform", machine.conda_platform, "--override-channels", "-c", "conda-forge"]
    create += [f"python={PYTHON}", *machine.conda_packages]
    subprocess.run(create, check=True, env={**os.environ, "CONDA_OVERRIDE_GLIBC": "2.28"})
    site = prefix / machine.site
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-warn-conflicts"]
    pip += ["--only-binary=:all:", f"--python-version={PYTHON}", f"--target={site}"]
    pip += [f"--platform={one}" for one in machine.wheel_platforms]
    subprocess.run([*pip, *wheels], check=True)
    (site / "d2trace.pth").write_text(os.path.relpath(ROOT, site))
    machine.finish(prefix, script)
    ready.write_text(wanted)
    return script


def write_artifacts(folder: Path) -> None:
    """The demo in fp32 and int8, some labelled images, and what each artifact gives here."""
    import d2trace

    write_coco = runpy.run_path(str(ROOT / "datasets" / "shapes.py"))["write_coco"]
    write_coco(folder / "calibration", 10, 1, (192, 256))
    labels = write_coco(folder / "data", 2, 0, (192, 256))
    for precision in ("fp32", "int8"):
        calibrate = folder / "calibration" / "images" if precision == "int8" else None
        how: dict[str, Any] = {
            "precision": precision,
            "calibrate": calibrate,
            "class_names": CLASS_NAMES,
        }
        d2trace.export("demo", folder / precision, format="onnx", **how)
        records = d2trace.predict(folder / precision, folder / "data" / "images").records
        (folder / f"{precision}.json").write_text(json.dumps(records))
    labels.rename(folder / "labels.json")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machines", nargs="*", metavar="MACHINE", help="windows, arm")
    parser.add_argument("--artifacts", type=Path, metavar="FOLDER", help="keep them here, to reuse")
    parser.add_argument("-k", default="", metavar="WORDS", help="only the tests that match")
    args = parser.parse_args()
    if unknown := set(args.machines) - set(MACHINES):
        parser.error(f"no machine {', '.join(unknown)}; choose from {', '.join(MACHINES)}")
    pythons = {name: python_of(name) for name in args.machines or MACHINES}
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        artifacts = (args.artifacts or Path(scratch)).resolve()
        if not (artifacts / "labels.json").exists():
            write_artifacts(artifacts)
        environment = {**os.environ, "D2TRACE_ARTIFACTS": str(artifacts)}
        for setting in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):  # compiling is slow under qemu
            environment.pop(setting, None)
        for name, python in pythons.items():
            pytest = [str(python), "-m", "pytest", "-q", "-rs", "--tb=short", "-k", args.k]
            pytest += ["-p", "no:cacheprovider", "-m", "slow or not slow", *MACHINES[name].tests]
            # Wine's Python cannot start on every kind of stream, but it can on pipes.
            done = subprocess.run(
                pytest,
                cwd=ROOT,
                env=environment,
                input=b"",
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            print(done.stdout.decode(errors="replace"), file=sys.stderr)
            print(f"{name}: {'FAILED' if done.returncode else 'passed'}", flush=True)
            failed |= done.returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
