#!/usr/bin/env python
"""A server's peak memory while eight clients send the largest requests that its limits allow.

Starts `d2trace serve` on a loopback port. Fails at 1 GB. Linux only.
"""

import argparse
import http.client
import io
import json
import math
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import numpy as np  # noqa: E402
import tifffile  # noqa: E402
from PIL import Image  # noqa: E402

from d2trace.runtime.images.reading import MAX_SIDE  # noqa: E402
from d2trace.serving.limits import Limits  # noqa: E402
from d2trace.serving.protocol import JSON_LENGTH  # noqa: E402

CLIENTS, MOST_MEGABYTES = 8, 1000
BYTES, PIXELS = int(Limits().megabytes * 1e6), int(Limits().megapixels * 1e6)
INFER = "/v2/models/model/infer"
Request = tuple[str, bytes, dict[str, str]]


def picture(pixels: int, width: int = 0) -> Image.Image:
    width = width or math.isqrt(pixels * 4 // 3)
    demo = Image.open(ROOT / "d2trace/demo/shapes.png").convert("RGB")
    return demo.resize((width, pixels // width), Image.Resampling.NEAREST)


def saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tensor(shape: tuple[int, ...], **more: Any) -> bytes:
    entry = {"name": "image", "datatype": "UINT8", "shape": shape, **more}
    return json.dumps({"inputs": [entry]}, separators=(",", ":")).encode()


def requests() -> Iterator[tuple[str, Request]]:
    for share in (4, 2):
        yield (
            f"JPEG with 1/{share} of the pixels",
            ("/predict", saved(picture(PIXELS // share), "JPEG"), {}),
        )
    png = saved(largest := picture(PIXELS), "PNG")
    yield "PNG, filled up to the most bytes", ("/predict", png.ljust(BYTES, b"\0"), {})
    part = b'--edge\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\n%b\r\n--edge--'
    form = {"Content-Type": "multipart/form-data; boundary=edge"}
    yield "the same in a form", ("/predict", part % png.ljust(BYTES - 100, b"\0"), form)
    yield "the widest PNG", ("/predict", saved(picture(PIXELS, MAX_SIDE), "PNG"), {})
    yield "WebP", ("/predict", saved(largest, "WEBP", method=0), {})
    for share in (1, 2, 4):
        deep = np.asarray(picture(PIXELS // share).convert("RGBA"), np.float64)
        tifffile.imwrite(file := io.BytesIO(), deep, photometric="rgb", compression="zstd")
        yield f"64-bit TIFF with 1/{share} of the pixels", ("/predict", file.getvalue(), {})
    deep = np.asarray(picture(PIXELS * 2 // 3).convert("RGBA"), np.float64)
    layout: Any = {"compression": "zstd", "predictor": True, "rowsperstrip": len(deep)}
    tifffile.imwrite(file := io.BytesIO(), deep, photometric="rgb", **layout)
    yield "64-bit TIFF in one strip", ("/predict", file.getvalue(), {})
    raw = np.asarray(largest)
    head = tensor(raw.shape, parameters={"binary_data_size": raw.size})
    yield "a binary tensor", (INFER, head + raw.tobytes(), {JSON_LENGTH: str(len(head))})
    side = math.isqrt(min(BYTES // 8 - 10_000, PIXELS))
    yield "nested JSON", (INFER, tensor((side, side, 3), data=[[[0] * 3] * side] * side), {})


def post(address: str, request: Request) -> int:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", *request)
        answer = connection.getresponse()
        answer.read()
        return answer.status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", nargs="?", default=ROOT / "tests/data/v1/onnx")
    parser.add_argument("--workers", default="4", help="default: 4, the most that a server picks")
    args = parser.parse_args()
    command = [sys.executable, "-m", "d2trace", "serve", str(Path(args.artifact).resolve())]
    command += ["--port", "0", "--workers", args.workers, "--pixel-range", "0,255"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server:
        try:
            started = next(line for line in server.stderr or () if line.startswith("serving on"))
            send, statuses = partial(post, started.split("//")[1].strip()), set[int]()
            # Sizes up to full HD leave each worker with the most memory that it keeps.
            sizes = np.linspace(1e6, 1920 * 1088, 2 * CLIENTS, dtype=int).tolist()
            usual: list[Request] = [
                ("/predict", saved(picture(size), "JPEG"), {}) for size in sizes
            ]
            for name, request in requests():
                with ThreadPoolExecutor(CLIENTS) as pool:
                    statuses.update(pool.map(send, usual))
                    statuses.update(counts := Counter(pool.map(send, [request] * CLIENTS)))
                status = Path(f"/proc/{server.pid}/status").read_text()
                peak = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
                print(f"{name}: {dict(counts)}, at most {peak:.0f} MB so far", flush=True)
        finally:
            server.terminate()
    return int(peak >= MOST_MEGABYTES or statuses != {200})


if __name__ == "__main__":
    sys.exit(main())
