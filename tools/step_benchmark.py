#!/usr/bin/env python
"""Time a training step with swapped parts against eager, interleaved, on the same work."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage

import d2trace


def compile_parts(model: Any) -> None:
    """As users do it: the rest of a detector branches on data, and would only break the graph."""
    for path, module in model.named_modules():
        if path.rpartition(".")[2] in ("backbone", "rpn_head", "head", "box_head"):
            module.compile()


ROUTES: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: None,
    "swapped": d2trace.swap_parts,
    "optimized": partial(d2trace.swap_parts, optimize=True),
    "channels-last": lambda model: model.to(memory_format=torch.channels_last),
    "compiled": compile_parts,
}


def make_batch(height: int, width: int, objects: int = 2) -> list[dict[str, Any]]:
    corners = torch.tensor([[0.1, 0.1, 0.5, 0.6], [0.4, 0.3, 0.9, 0.9]])
    masks = torch.rand(objects, height, width) > 0.5
    more = torch.rand(max(objects - 2, 0), 2) * 0.7
    corners = torch.cat([corners, torch.cat([more, more + 0.25], 1)])[:objects]
    truth = Instances(
        (height, width),
        gt_boxes=Boxes(corners * torch.tensor([width, height, width, height])),
        gt_classes=torch.zeros(objects, dtype=torch.int64),
        gt_masks=BitMasks(masks),
    )
    return [{"image": torch.rand(3, height, width) * 255, "instances": truth} for _ in range(2)]


def step(model: torch.nn.Module, optimizer: Any, batch: Any, seed: int) -> tuple[float, float]:
    torch.manual_seed(seed)
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = torch.stack(list(model(batch).values())).sum()
    loss.backward()
    optimizer.step()
    value = loss.item()  # Waits for a GPU.
    return time.perf_counter() - start, value


def stepper(route: str, args: argparse.Namespace) -> Callable[[int], tuple[float, float]]:
    model = d2trace.build_model(args.config, overrides=args.overrides, random_weights=True)
    ROUTES[route](model.train().to(args.device))
    # With a rate of zero the optimizer does its work, and every step stays the same size.
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.0, 0.9)
    torch.manual_seed(0)
    return partial(step, model, optimizer, make_batch(args.size[0], args.size[1], args.objects))


def peak_megabytes(route: str, args: argparse.Namespace) -> float:
    """Of a new process over three steps, the first with its proof."""
    run = stepper(route, args)
    with EventStorage():
        for seed in range(3):
            run(seed)
    if args.device != "cpu":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def profile(run: Callable[[int], Any]) -> None:
    with torch.profiler.profile() as recording:
        run(0)
    for row in sorted(recording.key_averages(), key=lambda row: -row.self_cpu_time_total)[:10]:
        print(f"  {row.key[:48]:48}{row.self_cpu_time_total / 1000:8.0f} ms")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--config", default="demo", help="a box or mask model (default: demo)")
    add("--size", type=int, nargs=2, default=(192, 256), metavar=("H", "W"))
    add("--objects", type=int, default=2, help="in each of the two images (default: 2)")
    add("--seconds", type=float, default=30, help="how long to measure")
    add("--routes", default="swapped,optimized", help=f"beside eager, some of: {', '.join(ROUTES)}")
    add("--device", default="cpu")
    add("--no-memory", action="store_true", help="leave out the peak memory")
    add("--profile", action="store_true", help="list each route's slowest operators")
    add("overrides", nargs="*", metavar="KEY VALUE")
    args = parser.parse_args()
    names = list(dict.fromkeys(["eager", *args.routes.split(",")]))
    if unknown := set(names) - set(ROUTES):
        parser.error(f"there is no route {min(unknown)!r}")

    peaks = {}
    for name in [] if args.no_memory else [name for name in names if name != "compiled"]:
        # Before this process grows, as Linux starts a child's peak at its parent's size.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peaks[name] = process.submit(peak_megabytes, name, args).result()
    runs = {name: stepper(name, args) for name in names}
    times: dict[str, list[float]] = {name: [] for name in names}
    with EventStorage():
        first = {name: run(0)[0] for name, run in runs.items()}
        deadline = time.monotonic() + args.seconds
        while (done := len(times["eager"])) < 3 or time.monotonic() < deadline:
            losses = {}
            for name in names[:: -1 if done % 2 else 1]:
                seconds, losses[name] = runs[name](done)
                times[name].append(seconds)
            for name, loss in losses.items():
                # A score that rounds otherwise changes which proposals are sampled.
                room = 1e-4 if name == "swapped" else 0.05
                if not abs(loss - losses["eager"]) <= room * abs(loss):
                    sys.exit(f"error: the losses differ: {losses}")
        print(f"{done} rounds, {torch.get_num_threads()} threads, torch {torch.__version__}")
        for name, series in times.items():
            low, middle, high = statistics.quantiles(e / t for e, t in zip(times["eager"], series))
            memory = (
                f"{peaks[name]:6.0f} MB ({peaks[name] / peaks['eager']:.2f})"
                if name in peaks
                else ""
            )
            print(
                f"{name:14}{statistics.median(series) * 1000:7.0f} ms  {middle:.2f}x eager "
                f"(quartiles {low:.2f} to {high:.2f})  first step {first[name]:5.1f} s {memory}"
            )
        for name in names if args.profile else ():
            print(name)
            profile(runs[name])
    return 0


if __name__ == "__main__":
    sys.exit(main())
