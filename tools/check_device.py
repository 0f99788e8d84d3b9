#!/usr/bin/env python
"""Checks and times every artifact in a folder on one device, with no detectron2.

Run it from a checkout. It needs only torch and torchvision, and the runtime of any ONNX or
OpenVINO artifact. Export each precision into a subfolder of its own first.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import d2trace
from d2trace.manifest import MANIFEST_NAME
from d2trace.models.scenes import drawn_scene
from d2trace.verify.report import describe


def milliseconds(call: Callable[[], Any], rounds: int) -> str:
    """Each call must wait for its result."""
    seconds = []
    for _ in range(rounds + 2):
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    return f"{statistics.median(seconds[2:]) * 1e3:.1f} ms"


def check(folder: Path, device: str, rounds: int, trust_code: bool) -> None:
    options: dict[str, Any] = {"device": device, "trust_code": trust_code}
    print(" ", describe(d2trace.verify_artifact(folder, recorded=True, **options)))
    predictor = d2trace.load(folder, **options)
    height, width = predictor.manifest.static or (480, 640)
    image = drawn_scene(height, width, 0, predictor.signature.channels)
    inputs = predictor.signature.side_examples(image)
    print(f"  {height}x{width} in {milliseconds(lambda: predictor(image, **inputs), rounds)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an artifact, or a folder of them")
    parser.add_argument("--device", default="cuda", help="as for d2trace.load (default: cuda)")
    parser.add_argument("--rounds", type=int, default=20, help="timed runs (default: 20)")
    parser.add_argument("--trust-code", action="store_true", help="open TorchScript and aoti too")
    args = parser.parse_args()
    files = [*args.folder.glob(MANIFEST_NAME), *sorted(args.folder.glob(f"*/{MANIFEST_NAME}"))]
    if not files or args.rounds < 1:
        parser.error(f"{args.folder} must hold an artifact, and --rounds be 1 or more")
    failures = 0
    for file in files:
        print(file.parent)
        try:
            check(file.parent, args.device, args.rounds, args.trust_code)
        except d2trace.D2TraceError as error:
            failures += 1
            print(f"  FAILED: {error}")
    print(f"{len(files) - failures} of {len(files)} artifacts passed on {args.device}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
