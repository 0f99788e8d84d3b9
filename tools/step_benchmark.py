#!/usr/bin/env python
"""Time a training step with traced parts against eager, interleaved, on the same work."""

import argparse
import copy
import statistics
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage

import d2trace


def make_batch(height: int, width: int) -> list[dict[str, Any]]:
    corners = torch.tensor([[0.1, 0.1, 0.5, 0.6], [0.4, 0.3, 0.9, 0.9]])
    truth = Instances(
        (height, width),
        gt_boxes=Boxes(corners * torch.tensor([width, height, width, height])),
        gt_classes=torch.tensor([0, 0]),
        gt_masks=BitMasks(torch.rand(2, height, width) > 0.5),
    )
    return [{"image": torch.rand(3, height, width) * 255, "instances": truth} for _ in range(2)]


def step(model: torch.nn.Module, optimizer: Any, batch: Any, seed: int) -> tuple[float, float]:
    torch.manual_seed(seed)
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = torch.stack(list(model(batch).values())).sum()
    loss.backward()
    optimizer.step()
    return time.perf_counter() - start, loss.item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="demo", help="a box or mask model (default: demo)")
    parser.add_argument("--size", type=int, nargs=2, default=(192, 256), metavar=("H", "W"))
    parser.add_argument("--seconds", type=float, default=30, help="how long to measure")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    args = parser.parse_args()

    eager = d2trace.build_model(args.config, overrides=args.overrides, random_weights=True).train()
    models = {"eager": eager, "traced": copy.deepcopy(eager)}
    d2trace.swap_parts(models["traced"])
    # With a rate of zero the optimizer does its work, and every step stays the same size.
    optimizers = {name: torch.optim.SGD(m.parameters(), 0.0, 0.9) for name, m in models.items()}
    torch.manual_seed(0)
    batch = make_batch(*args.size)
    times: dict[str, list[float]] = {name: [] for name in models}
    deadline = time.monotonic() + args.seconds
    with EventStorage():
        while (done := len(times["eager"])) < 4 or time.monotonic() < deadline:
            losses = []
            for name in sorted(models, reverse=done % 2 == 1):
                seconds, loss = step(models[name], optimizers[name], batch, done)
                times[name].append(seconds)
                losses.append(loss)
            if not abs(losses[0] - losses[1]) <= 1e-4 * abs(losses[0]):
                sys.exit(f"error: the losses differ: {losses}")

    times = {name: series[1:] for name, series in times.items()}  # The first step warms up.
    for name, series in times.items():
        print(f"{name:7}{statistics.median(series) * 1000:8.1f} ms a step")
    low, middle, high = statistics.quantiles([t / e for e, t in zip(*times.values())], n=4)
    print(
        f"traced / eager: {middle:.3f} (quartiles {low:.3f} to {high:.3f}; "
        f"{len(times['eager'])} pairs, {torch.get_num_threads()} threads)"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
