"""What the commands that write an artifact share."""

import argparse
import sys
import time
from pathlib import Path

from d2trace.cli.console import size_in_words
from d2trace.formats import get_format, optional_passes
from d2trace.manifest import RECORD_NAME, Manifest
from d2trace.settings import PRECISIONS
from d2trace.shell import typed
from d2trace.verify.report import describe


def add_speed_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speed").add_argument
    add("--precision", default="fp32", choices=PRECISIONS, help="default: fp32")
    add("--calibrate", metavar="FOLDER", help="typical images, for int8")
    add("--target", default="cpu", choices=("cpu", "gpu"), help="gpu leaves out CPU-only tuning")
    add(
        "--skip-pass",
        dest="skip_passes",
        action="append",
        default=[],
        choices=optional_passes(),
        metavar="PASS",
        help="switch off one of: %(choices)s; may be repeated",
    )


def add_check_options(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add(
        "--no-verify",
        dest="verify",
        action="store_false",
        help="publish it unchecked; the manifest says so",
    )
    add("--max-loss", type=float, metavar="L", help="for precisions below fp32 (default: 0.15)")


def add_report(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--report", metavar="FILE.html", help="write a page with the verdict, pictures and figures"
    )


def print_report(args: argparse.Namespace) -> None:
    if args.report:
        print(f"report: {args.report}", file=sys.stderr)


def print_summary(manifest: Manifest, output: str, started: float) -> None:
    files = [Path(output, name) for name in manifest.checksums if name != RECORD_NAME]
    size = size_in_words(sum(file.stat().st_size for file in files))
    weights = ", RANDOM weights" if manifest.source.get("random_weights") else ""
    main_file = Path(output, get_format(manifest.format).files[0])
    print(f"wrote {main_file} ({size}{weights}) in {time.monotonic() - started:.0f} s")
    print(describe(manifest.verification, told=manifest.notes))


def next_step(manifest: Manifest, args: argparse.Namespace) -> str:
    is_code = get_format(manifest.format).is_code
    if manifest.part is not None:
        arguments = ", ".join(manifest.part["arguments"])
        keyword = ", trust_code=True" * is_code
        return f"next, in Python: d2trace.load({args.output!r}{keyword})({arguments})"
    image = args.sample_images[0] if args.sample_images else "IMAGE"
    words = ["d2trace", "predict", args.output, image, "--draw", "pictures"]
    for spec in (spec for spec in manifest.inputs if spec.example):
        words += ["--input", f"{spec.name}=FILE.npy"]
    if args.pixel_range:
        words.append("--pixel-range={:g},{:g}".format(*args.pixel_range))
    return "next: " + typed(*words, *["--trust-code"] * is_code)
