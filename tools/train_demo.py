#!/usr/bin/env python
"""Train the demo model, or the tests' panoptic keypoint model, with stock detectron2 on a CPU."""

import argparse
import json
import runpy
from pathlib import Path

import numpy as np
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances, Keypoints
from detectron2.utils.events import EventStorage
from PIL import Image
from safetensors.torch import load_file, save_file
from tqdm import trange

ROOT = Path(__file__).resolve().parents[1]
DEMO = ROOT / "d2trace" / "demo"
# By path, because an installed package may also be called `datasets`.
SHAPES = runpy.run_path(str(ROOT / "datasets" / "shapes.py"))

SIDE, BATCH = 128, 4
FIRST_SEED = 1_000_000  # lower seeds are left for evaluation
SAMPLE_SEED = 9


def example(seed: int) -> dict:
    """One training input, cut from a scene at the scale the model is tested at."""
    rng = np.random.default_rng(seed)
    blank = seed % 12 == 0
    side = int(rng.integers(SIDE, 208))
    scene = SHAPES["make_scene"](seed, side, side, 0 if blank else int(rng.integers(3, 8)))
    # The window is centred near a shape, so that most examples hold one.
    x, y = scene.shapes[0].keypoints[0] + rng.uniform(-20, 20, 2) if scene.shapes else (0, 0)
    left, top = (int(np.clip(value - SIDE / 2, 0, side - SIDE)) for value in (x, y))
    window = np.s_[top : top + SIDE, left : left + SIDE]
    image, semantic = scene.image[window].copy(), scene.semantic[window].astype(np.int64)
    if blank:  # flat images teach it to find nothing
        image[:] = [0, 255, rng.integers(256), rng.integers(256, size=3)][rng.integers(4)]
        semantic[:] = 1
        # A smaller image is padded, and the padding's edge must not look like a shape.
        rows, columns = rng.integers(16, 2 * SIDE, 2)
        image, semantic = image[:rows, :columns], semantic[:rows, :columns]

    shapes = [shape for shape in scene.shapes if shape.mask[window].sum() > 0.4 * shape.mask.sum()]
    boxes = np.array([shape.box for shape in shapes]).reshape(-1, 4) - (left, top, left, top)
    masks = np.array([shape.mask[window] for shape in shapes], bool).reshape(-1, SIDE, SIDE)
    points = np.array([shape.keypoints for shape in shapes]).reshape(-1, 3, 2) - (left, top)
    truth = Instances(
        (SIDE, SIDE),
        gt_classes=torch.tensor([shape.label for shape in shapes], dtype=torch.int64),
        gt_boxes=Boxes(torch.tensor(boxes.clip(0, SIDE), dtype=torch.float32)),
        gt_masks=BitMasks(masks),
        gt_keypoints=Keypoints(np.pad(points, ((0, 0), (0, 0), (0, 1)), constant_values=2)),
    )
    bgr = torch.from_numpy(image[:, :, ::-1].transpose(2, 0, 1).copy())
    return {"image": bgr, "instances": truth, "sem_seg": torch.from_numpy(semantic)}


def train(config: Path, output: Path, steps: int, rate: float, start: Path | None = None) -> None:
    torch.manual_seed(0)
    cfg = get_cfg()
    cfg.merge_from_file(str(config))
    model = build_model(cfg).train()
    if start:
        model.load_state_dict(load_file(start), strict=False)
    else:  # a deep, thin ResNet learns much sooner when each block starts near the identity
        for name, weight in model.named_parameters():
            if name.endswith("conv3.norm.weight"):
                torch.nn.init.constant_(weight, 0.1)
    optimiser = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, steps, pct_start=0.1)
    with EventStorage(), trange(steps, mininterval=5) as progress:
        for step in progress:
            batch = [example(FIRST_SEED + step * BATCH + index) for index in range(BATCH)]
            losses = model(batch)
            loss = sum(losses.values()) + 3 * losses["loss_cls"]  # the slowest to learn
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            optimiser.step()
            schedule.step()
            progress.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
    save_file(model.state_dict(), output)
    print(f"{output}: {output.stat().st_size / 1e6:.1f} MB")


def write_labels(config: Path, *names: str) -> None:
    labels = {name: SHAPES[name.upper()] for name in ("class_names", "class_ids", *names)}
    config.with_suffix(".labels.json").write_text(json.dumps(labels) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--panoptic-keypoints", action="store_true", help="train the tests' model, from the demo's"
    )
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    weights = DEMO / "demo.safetensors"
    if args.panoptic_keypoints:
        config = ROOT / "tests" / "data" / "panoptic_keypoints.yaml"
        write_labels(config, "semantic_names", "keypoint_names", "skeleton")
        train(config, config.with_suffix(".safetensors"), args.steps or 400, 2e-3, weights)
    else:
        config = ROOT / "configs" / "demo.yaml"
        write_labels(config)
        Image.fromarray(SHAPES["make_scene"](SAMPLE_SEED, 360, 480, 6).image).save(
            DEMO / "shapes.png"
        )
        train(config, weights, args.steps or 1900, 3e-3)


if __name__ == "__main__":
    main()
