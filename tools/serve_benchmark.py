#!/usr/bin/env python
"""A server's throughput beside `d2trace predict`'s, and its memory over many mixed requests.

Starts `d2trace serve` on a loopback port, and checks every answer. Linux only, for the memory.
"""

import argparse
import http.client
import io
import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import numpy as np  # noqa: E402
from PIL import Image  # noqa: E402

import d2trace  # noqa: E402
from d2trace.runtime.bulk.files import find_images  # noqa: E402

CLIENTS = 8


def post(address: str, body: bytes) -> tuple[int, Any]:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/predict", body)
        answer = connection.getresponse()
        return answer.status, json.loads(answer.read())


def numbers(record: dict[str, Any]) -> list[list[float]]:
    return [[one["class"], one["score"], *one["box"]] for one in record["detections"]]


def throughput(artifact: str, files: list[str], address: str, rounds: int) -> None:
    """The time that `predict` takes to load the model is left out."""
    ratios: dict[str, list[float]] = {"server": [], "one by one": []}

    def timed(workers: int | None) -> tuple[float, list[dict[str, Any]]]:
        stamps, text = [], io.StringIO()
        text.flush = lambda: stamps.append(time.perf_counter())  # type: ignore[method-assign]
        d2trace.predict(artifact, files, json=text, workers=workers)
        records = list(map(json.loads, text.getvalue().splitlines()))
        return (stamps[-1] - stamps[1]) / (len(stamps) - 2), records

    for _ in range(rounds):
        seconds, records = timed(None)
        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            answers = list(pool.map(lambda f: post(address, Path(f).read_bytes())[1], files))
        ratios["server"].append(seconds * len(files) / (time.perf_counter() - started))
        ratios["one by one"].append(seconds / timed(1)[0])
        for answer, record in zip(answers, records, strict=True):
            np.testing.assert_allclose(numbers(answer), numbers(record), atol=1e-2)
    print(f"{sum(len(one['detections']) for one in records)} detections agree in each round")
    for name, values in ratios.items():
        spread = f"{min(values):.2f} to {max(values):.2f}"
        print(f"{name}: {statistics.median(values):.2f} of predict's throughput ({spread})")


def mixed_request(address: str, files: list[str], number: int) -> tuple[bool, int]:
    """Whether it was broken on purpose, and its status."""
    chance, content = random.Random(number), io.BytesIO()
    size = chance.randint(40, 700), chance.randint(40, 700)
    Image.open(chance.choice(files)).convert("RGB").resize(size, Image.Resampling.NEAREST).save(
        content, "JPEG"
    )
    body, is_broken = content.getvalue(), number % 10 == 0
    if is_broken:
        body = chance.choice([b"", body[: len(body) // 2], chance.randbytes(999), body[2:]])
    return is_broken, post(address, body)[0]


def endurance(files: list[str], address: str, process: int, requests: int) -> None:
    statuses, megabytes = Counter[tuple[bool, int]](), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for share in np.array_split(np.arange(requests), 10):
            statuses.update(pool.map(partial(mixed_request, address, files), share.tolist()))
            resident = Path(f"/proc/{process}/status").read_text().split("VmRSS:")[1].split()[0]
            megabytes.append(int(resident) // 1000)
    for (is_broken, status), count in sorted(statuses.items()):
        print(f"{count} {'broken' if is_broken else 'good'} requests got {status}")
    print("MB after each tenth:", *megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", help="of a model with upright boxes")
    parser.add_argument("images", help="a folder of a few dozen images or more")
    parser.add_argument("--rounds", type=int, default=5, help="of the throughput (default: 5)")
    parser.add_argument("--requests", type=int, default=5000, help="mixed ones (default: 5000)")
    args = parser.parse_args()
    files, artifact = list(find_images([args.images])), str(Path(args.artifact).resolve())
    command = [sys.executable, "-m", "d2trace", "serve", artifact, "--port", "0"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server:
        try:
            started = next(line for line in server.stderr or () if line.startswith("serving on"))
            address = started.split("//")[1].strip()
            if args.rounds:
                throughput(artifact, files, address, args.rounds)
            if args.requests:
                endurance(files, address, server.pid, args.requests)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
