"""Measures memory and time of bulk prediction: python tools/bulk_benchmark.py [ARTIFACT]

Each case runs in its own process. Exit status 1 means that a limit was missed.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from d2trace.cli.main import main as d2trace  # noqa: E402
from d2trace.runtime.detections import Detections  # noqa: E402
from d2trace.runtime.predictor import load  # noqa: E402
from d2trace.runtime.records import to_json, to_record  # noqa: E402

SAMPLE = ROOT / "d2trace/demo/shapes.png"
MASKS = 100


def predict_folder(artifact: Path, folder: Path, count: int) -> None:
    output = folder.with_suffix(".jsonl")
    with folder.with_suffix(".log").open("w") as log, redirect_stderr(log):
        status = d2trace(["predict", str(artifact), str(folder), "--json", str(output)])
    with output.open() as lines:
        done = sum(bool(json.loads(line).get("detections")) for line in lines)
    if status or done != count:
        raise SystemExit(f"only {done} of {count} images gave detections")


def write_large(artifact: Path, photo: Path) -> None:
    """Predicts on the photo, then writes 100 masks that each span most of it."""
    found = load(artifact)(photo)
    if found.mask_probs is None or not len(found):
        raise SystemExit(f"{artifact} finds no masks in {SAMPLE}")
    height, width = found.image_size
    margins = np.random.default_rng(0).uniform(0, 0.2, (MASKS, 4))
    boxes = np.abs(margins - [0, 0, 1, 1]) * [width, height, width, height]
    outputs = {name: rows[np.arange(MASKS) % len(found)] for name, rows in found.outputs.items()}
    large = Detections(found.image_size, {**outputs, "boxes": boxes.astype(np.float32)})
    photo.with_suffix(".jsonl").write_text(to_json(to_record(large, photo.name)))


def make_photo(photo: Path) -> None:
    Image.open(SAMPLE).convert("RGB").resize((6000, 4000)).save(photo)


def timed(case: Callable[..., None], *arguments: Any) -> tuple[float, float]:
    start = time.perf_counter()
    case(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak / (2**20 if sys.platform == "darwin" else 2**10)


def measure(case: Callable[..., None], *arguments: Any) -> tuple[float, float]:
    """Seconds and peak MiB, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(timed, case, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", nargs="?", type=Path, default=ROOT / "tests/data/v1/onnx")
    parser.add_argument("--images", type=int, default=2000, help="the small run has a tenth")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = []
        for count in (args.images // 10, args.images):
            folder = Path(scratch, str(count))
            for index in range(count):
                file = folder / str(index // 100) / f"{index}.png"
                file.parent.mkdir(parents=True, exist_ok=True)
                file.symlink_to(SAMPLE)
            seconds, peak = measure(predict_folder, args.artifact, folder, count)
            figures.append((seconds / count, peak))
            print(f"{count} images: {seconds:.1f} s, peak {peak:.0f} MiB", flush=True)
        pace, growth = (large / small for small, large in zip(*figures))
        print(f"ten times the images: {growth:.3f}x the memory, {pace:.2f}x the time per image")
        photo = Path(scratch, "photo.jpg")
        measure(make_photo, photo)  # Not in this process: a child would inherit its peak.
        seconds, peak = measure(write_large, args.artifact, photo)
        print(f"24 megapixels with {MASKS} masks to JSON: {seconds:.1f} s, peak {peak:.0f} MiB")
    return int(growth > 1.1 or peak * 2**20 > 2e9)


if __name__ == "__main__":
    sys.exit(main())
