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


def replayed(file: Path, image: Any, device: str, rounds: int) -> str:
    """The time of a static `.pt2` as a CUDA graph, which must follow a change of its input."""
    import torch

    module = torch.export.load(file).module().to(device)
    wanted = torch.from_numpy(image).to(device)
    given, graph = torch.zeros_like(wanted), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.device(device):
        expected = module(wanted)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            outputs = module(given)
        given.copy_(wanted)
        graph.replay()
        torch.testing.assert_close(outputs, expected)
        return milliseconds(lambda: (graph.replay(), torch.cuda.synchronize()), rounds)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"


def check(folder: Path, device: str, rounds: int, trust_code: bool) -> Callable[[], str] | None:
    """For a static torch graph on CUDA, gives the trial of graph capture that is still to run."""
    options: dict[str, Any] = {"device": device, "trust_code": trust_code}
    print(" ", describe(d2trace.verify_artifact(folder, recorded=True, **options)))
    predictor = d2trace.load(folder, **options)
    manifest = predictor.manifest
    height, width = manifest.static or (480, 640)
    image = drawn_scene(height, width, 0, predictor.signature.channels)
    inputs = predictor.signature.side_examples(image)
    print(f"  {height}x{width} in {milliseconds(lambda: predictor(image, **inputs), rounds)}")
    if not (manifest.static and device.startswith("cuda") and (folder / "model.pt2").exists()):
        return None
    batch = image[None].repeat(manifest.batch, 0) if manifest.batch else image
    return lambda: replayed(folder / "model.pt2", batch, device, rounds)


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
    failures, captures = 0, {}
    for file in files:
        print(file.parent)
        try:
            captures[file.parent] = check(file.parent, args.device, args.rounds, args.trust_code)
        except d2trace.D2TraceError as error:
            failures += 1
            print(f"  FAILED: {error}")
    # Last, since a capture that fails can leave CUDA unusable in this process.
    for folder, capture in captures.items():
        try:
            if capture:
                print(f"{folder} as a CUDA graph: {capture()}")
        except Exception as error:
            print(f"{folder} cannot be a CUDA graph: {first_line(error)}")
    print(f"{len(files) - failures} of {len(files)} artifacts passed on {args.device}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
