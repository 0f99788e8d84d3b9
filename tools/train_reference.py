#!/usr/bin/env python
"""Trains the full-size model behind the docs' accuracy figures: Faster R-CNN R50-FPN.

The backbone is the frozen one of facebook/detr-resnet-50, downloaded from the Hugging Face Hub.
Writes config.yaml, model_final.pth and val.json, whose images are kept out of training.
"""

import argparse
import json
import random
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

_CONFIG = "COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml"
_CROP, _SHORT_SIDES = (320, 384), (400, 480, 560, 640, 720, 800)
_RENAMES = (
    (r"^conv1", "stem.conv1"),
    (r"^bn1", "stem.conv1.norm"),
    (r"^layer(\d)", lambda found: f"res{int(found[1]) + 1}"),
    (r"bn(\d)", r"conv\1.norm"),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
)


def backbone_weights() -> dict[str, Any]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    state, prefix = {}, "model.backbone.conv_encoder.model."
    for key, value in load_file(
        hf_hub_download("facebook/detr-resnet-50", "model.safetensors")
    ).items():
        if key.startswith(prefix) and "num_batches" not in key:
            key = key.removeprefix(prefix)
            for pattern, name in _RENAMES:
                key = re.sub(pattern, name, key)  # type: ignore[call-overload]
            state[key] = value
    return state


def config_for(class_count: int) -> Any:
    from detectron2 import model_zoo

    cfg = model_zoo.get_config(_CONFIG)
    cfg.merge_from_list(
        f"""MODEL.DEVICE cpu MODEL.BACKBONE.FREEZE_AT 5 MODEL.RESNETS.STRIDE_IN_1X1 False
        INPUT.FORMAT RGB MODEL.PIXEL_MEAN [123.675,116.28,103.53]
        MODEL.PIXEL_STD [58.395,57.12,57.375]
        MODEL.ROI_HEADS.NUM_CLASSES {class_count} MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 64
        MODEL.RPN.PRE_NMS_TOPK_TRAIN 300 MODEL.RPN.POST_NMS_TOPK_TRAIN 300""".split()
    )
    cfg.MODEL.WEIGHTS, cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = "", (), ()
    return cfg


def train(cfg: Any, records: list[dict[str, Any]], steps: int) -> Any:
    import torch
    from detectron2.data import DatasetMapper, build_detection_train_loader, transforms
    from detectron2.modeling import build_model
    from detectron2.utils.events import EventStorage
    from tqdm import trange

    model = build_model(cfg).train()
    model.backbone.bottom_up.load_state_dict(backbone_weights())
    model.to(memory_format=torch.channels_last)
    augmentations = [
        transforms.ResizeShortestEdge(_SHORT_SIDES, cfg.INPUT.MAX_SIZE_TEST, "choice"),
        transforms.RandomCrop("absolute", _CROP),
        transforms.RandomFlip(),
    ]
    mapper = DatasetMapper(is_train=True, augmentations=augmentations, image_format="RGB")
    batches = iter(build_detection_train_loader(records, mapper=mapper, total_batch_size=2))
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 2e-4, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1, 2 * (1 - step / steps))
    )
    with EventStorage():
        for _ in (bar := trange(steps, desc="training", mininterval=10)):
            optimizer.zero_grad()
            (loss := torch.stack(list(model(next(batches)).values())).sum()).backward()
            optimizer.step()
            schedule.step()
            bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
    return model.to(memory_format=torch.contiguous_format)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--train", required=True, metavar="JSON", help="in COCO format")
    add("--images", required=True, metavar="FOLDER", help="where each file_name starts from")
    add("--output", required=True, type=Path, metavar="FOLDER", help="for the three files")
    add("--steps", type=int, default=500, help="of two crops each (default: 500)")
    add("--validation", type=int, default=60, metavar="N", help="images to keep out (default: 60)")
    args = parser.parse_args()
    if find_spec("huggingface_hub") is None:
        parser.error("the backbone's download needs huggingface_hub: pip install '.[reference]'")

    import torch
    from detectron2.data.datasets import load_coco_json
    from detectron2.utils.env import seed_all_rng

    seed_all_rng(0)
    data = json.loads(Path(args.train).read_bytes())
    images = random.Random(0).sample(data["images"], args.validation)
    kept_out = {image["id"] for image in images}
    objects = [entry for entry in data["annotations"] if entry["image_id"] in kept_out]
    names = [category["name"] for category in sorted(data["categories"], key=lambda c: c["id"])]
    cfg = config_for(len(names))
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "val.json").write_text(
        json.dumps({**data, "images": images, "annotations": objects})
    )
    (args.output / "config.yaml").write_text(cfg.dump())
    (args.output / "config.labels.json").write_text(json.dumps({"class_names": names}))

    records = load_coco_json(args.train, args.images, "train")  # a name numbers classes from 0
    model = train(cfg, [one for one in records if one["image_id"] not in kept_out], args.steps)
    torch.save({"model": model.state_dict()}, args.output / "model_final.pth")


if __name__ == "__main__":
    main()
