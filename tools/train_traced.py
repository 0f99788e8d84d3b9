#!/usr/bin/env python
"""Train with traced parts, and export a verified artifact at each checkpoint.

This is detectron2's usual training script with two more lines: `swap_parts` and `ExportHook`.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from detectron2.config import get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer, default_argument_parser, default_setup
from torch import nn

import d2trace
from d2trace.workflows.training.launch import launch


def trainer_for(args: argparse.Namespace) -> type[DefaultTrainer]:
    class Trainer(DefaultTrainer):
        @classmethod
        def build_model(cls, cfg: Any) -> nn.Module:
            model = super().build_model(cfg)
            if not args.eager:
                d2trace.swap_parts(model, optimize=args.optimize)
            return model

    return Trainer


def train(args: argparse.Namespace) -> None:
    cfg = get_cfg()
    cfg.merge_from_file(args.config_file)
    if args.coco:
        register_coco_instances("d2trace_train", {}, *args.coco)
        cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("d2trace_train",), ()
    cfg.merge_from_list(args.opts)
    cfg.freeze()
    default_setup(cfg, args)

    trainer = trainer_for(args)(cfg)
    if not args.no_export:
        trainer.register_hooks([d2trace.ExportHook(cfg, background=args.background)])
    trainer.resume_or_load(resume=args.resume)
    trainer.train()


def main() -> None:
    parser = default_argument_parser(epilog=__doc__)
    parser.add_argument(
        "--coco", nargs=2, metavar=("JSON", "IMAGES"), help="train on this COCO-format data set"
    )
    parts = parser.add_mutually_exclusive_group()
    parts.add_argument("--eager", action="store_true", help="leave the parts untraced, to compare")
    parts.add_argument("--optimize", action="store_true", help="the same gradients, sooner")
    parser.add_argument("--no-export", action="store_true", help="save checkpoints only")
    parser.add_argument("--background", action="store_true", help="export while training goes on")
    args = parser.parse_args()
    if not Path(args.config_file).is_file():
        parser.error("--config-file must name a YAML config")
    if args.eval_only:
        parser.error("this script only trains; `d2trace eval` scores an exported artifact")
    launch(train, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args,))


if __name__ == "__main__":
    main()
