#!/usr/bin/env python
"""From a trained detector to smaller ONNX files, by quantization-aware training and by pruning.

For R-CNNs with an FPN. Exports five verified artifacts, and prints the box AP of each beside
that of its model in torch. With --time, only times those that an earlier run left in --output.
"""

import argparse
import functools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tabulate import tabulate

import d2trace
from d2trace.machine import usable_cores
from d2trace.runtime.images.reading import read_image
from d2trace.workflows.bench import runners
from d2trace.workflows.bench.timing import race, table

ROUTES = ("fp32", "calibrated", "qat", "pruned", "pruned-qat")
# The layers whose outputs are scores, offsets, masks or keypoints, by the end of their path.
LAST = ("objectness_logits", "anchor_deltas", "cls_score", "bbox_pred", ".predictor", "lowres")


def batches_for(model: Any, records: list[dict[str, Any]], size: int) -> Iterator[Any]:
    from detectron2.data import DatasetMapper, build_detection_train_loader, transforms

    rule, heads = model.d2trace_info.rule, getattr(model, "roi_heads", None)
    resize = transforms.ResizeShortestEdge(rule.min_size, rule.max_size, "choice")
    mapper = DatasetMapper(
        is_train=True,
        augmentations=[resize, transforms.RandomFlip()],
        image_format=rule.channel_order,
        use_instance_mask=getattr(heads, "mask_on", False),
        instance_mask_format="bitmask",  # takes RLE as well as polygons
        use_keypoint=getattr(heads, "keypoint_on", False),
    )
    return iter(build_detection_train_loader(records, mapper=mapper, total_batch_size=size))


def fine_tune(model: Any, batches: Iterator[Any], steps: int, rate: float) -> None:
    import torch
    from detectron2.utils.events import EventStorage
    from tqdm import trange

    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1) * (1 - step / max(steps, 1))
    )
    with EventStorage():
        for _ in trange(steps, desc="training", disable=None):
            optimizer.zero_grad()
            torch.stack(list(model.train()(next(batches)).values())).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            schedule.step()
    model.eval()


def wiring(model: Any, image: Any) -> list[Any]:
    """Calls each layer of an R-CNN with an FPN. torch-pruning can lose its way in a real call."""
    from torch.nn.functional import adaptive_avg_pool2d

    features, heads = list(model.backbone(image).values()), model.roi_heads

    def pooled(pooler: Any) -> Any:
        return sum(adaptive_avg_pool2d(level, pooler.output_size) for level in features)

    results = [*model.proposal_generator.rpn_head(features)]
    results += heads.box_predictor(heads.box_head(pooled(heads.box_pooler)))
    if heads.mask_on:
        results.append(heads.mask_head.layers(pooled(heads.mask_pooler)))
    if heads.keypoint_on:
        results.append(heads.keypoint_head.layers(pooled(heads.keypoint_pooler)))
    return results


def prune(model: Any, share: float) -> None:
    """Removes that share of every layer's channels, those with the smallest weights."""
    import torch
    import torch_pruning

    # This gives each convolution and norm a call of its own.
    d2trace.replace_part(model, "backbone", d2trace.symbolic_trace(model.backbone))
    torch_pruning.pruner.MagnitudePruner(
        model,
        torch.zeros(1, len(model.pixel_mean), 64, 64, device=model.device),
        forward_fn=wiring,
        importance=torch_pruning.importance.MagnitudeImportance(),
        pruning_ratio=share,
        ignored_layers=[layer for path, layer in model.named_modules() if path.endswith(LAST)],
    ).step()


def make_artifacts(args: argparse.Namespace) -> None:
    from detectron2.data.datasets import load_coco_json
    from detectron2.utils.env import seed_all_rng

    seed_all_rng(0)
    # With a name, category ids are numbered from 0.
    records = [
        one for one in load_coco_json(args.train, args.images, "train") if one["annotations"]
    ]
    pictures = [Path(one["file_name"]).resolve() for one in records]
    rows = []

    def deploy(route: str, model: Any, **options: Any) -> None:
        print(f"exporting {route}", file=sys.stderr)
        saved, folder = args.output / f"{route}.pt", args.output / route
        d2trace.save_model(model, saved)
        source = {"weights": saved, "trust_code": True}
        d2trace.export(
            args.config, folder, format="onnx", sample_images=pictures[:4], **source, **options
        )
        scores = d2trace.evaluate(folder, args.test, args.images, config=args.config, **source)
        size = sum(file.stat().st_size for file in folder.glob("model.*"))
        rows.append(
            [route, *(scores[by]["bbox"]["AP"] for by in ("eager", "artifact")), size / 1e6]
        )

    def train_quantized(model: Any) -> None:
        d2trace.prepare_qat(model)
        fine_tune(model, batches, args.qat_steps, args.rate / 10)

    model = d2trace.build_model(args.config, args.weights, device=args.device)
    batches = batches_for(model, records, args.batch)
    deploy("fp32", model)
    with tempfile.TemporaryDirectory() as folder:
        for number, picture in enumerate(pictures[:64]):
            Path(folder, f"{number}{picture.suffix}").write_bytes(picture.read_bytes())
        deploy("calibrated", model, precision="int8", calibrate=folder)
    train_quantized(model)
    deploy("qat", model)

    model = d2trace.build_model(args.config, args.weights, device=args.device)
    prune(model, args.share)
    fine_tune(model, batches, args.prune_steps, args.rate)
    deploy("pruned", model)
    train_quantized(model)
    deploy("pruned-qat", model)
    headers = ["route", "box AP in torch", "box AP of the file", "MB"]
    print(tabulate(rows, headers, "github", floatfmt=("", ".1f", ".1f", ".2f")))


def time_artifacts(args: argparse.Namespace) -> None:
    first = json.loads(Path(args.test).read_bytes())["images"][0]["file_name"]
    entries: dict[str, Any] = {
        route: functools.partial(runners.artifact, str(args.output / route))
        for route in ROUTES
        if (args.output / route).is_dir()
    }
    if not entries:
        raise d2trace.InputError(f"{args.output} holds no artifacts\n  Run without --time first.")
    image = read_image(Path(args.images, first))
    print(table(race(entries, image, args.threads, args.rounds, lambda _message: None)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--config")
    add("--weights")
    add("--train", metavar="JSON", help="in COCO format")
    add("--test", metavar="JSON", required=True)
    add("--images", metavar="FOLDER", required=True)
    add("--output", metavar="FOLDER", type=Path, required=True)
    add("--share", type=float, default=0.25, help="of the channels, to prune")
    add("--prune-steps", type=int, default=600)
    add("--qat-steps", type=int, default=300)
    add("--rate", type=float, default=0.005, help="the peak learning rate; QAT takes a tenth")
    add("--batch", type=int, default=2)
    add("--device", default="cpu", help="to train on")
    add("--time", action="store_true")
    add("--threads", type=int, default=usable_cores(), help="for --time")
    add("--rounds", type=int, default=41, help="for --time")
    args = parser.parse_args()
    if not args.time and not (args.config and args.train):
        parser.error("--config and --train are needed, unless you pass --time")
    try:
        (time_artifacts if args.time else make_artifacts)(args)
    except d2trace.D2TraceError as error:
        parser.exit(error.exit_status, f"error: {error}\n")


if __name__ == "__main__":
    main()
