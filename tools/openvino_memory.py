#!/usr/bin/env python
"""Whether an artifact's memory stays level over many images of different sizes.

Fails if it grows by over a tenth after the first 150. Linux only.
"""

import argparse
import random
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from PIL import Image  # noqa: E402

import d2trace  # noqa: E402

WARM_UP, MOST_GROWTH = 150, 0.1


def resident_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", nargs="?", default=ROOT / "tests/data/v1/openvino")
    parser.add_argument("--image", default=ROOT / "d2trace/demo/shapes.png", help="is resized")
    parser.add_argument("--count", type=int, default=5000, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=1, help="default: %(default)s")
    args = parser.parse_args()
    if args.count <= WARM_UP:
        parser.error(f"--count must be over {WARM_UP}")
    predictor = d2trace.load(args.artifact, threads=args.threads)
    picture, megabytes = Image.open(args.image).convert("RGB"), []
    for number, size in enumerate(random.Random(0).sample(range(660**2), args.count), 1):
        height, width = (side + 40 for side in divmod(size, 660))
        predictor(picture.resize((width, height), Image.Resampling.NEAREST))
        megabytes.append(resident_megabytes())
        if number == WARM_UP or number % 250 == 0:
            print(f"{megabytes[-1]:.0f} MB after {number} images", flush=True)
    growth = max(megabytes[WARM_UP:]) / megabytes[WARM_UP - 1] - 1
    print(f"at most {growth:.1%} more than after the first {WARM_UP}")
    return int(growth > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
