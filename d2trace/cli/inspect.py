"""`d2trace inspect`: list a model's layers, and draw how they connect."""

import argparse
import sys
from pathlib import Path

from d2trace.cli.model_options import add_model_arguments, add_pixel_range, model_keywords
from d2trace.models.zoo import require_detectron2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--graph", type=Path, metavar="FILE", help="draw a .svg, .png, .pdf or .dot"
    )
    parser.add_argument(
        "--depth", type=int, default=3, help="how many parts of a module path to show (default: 3)"
    )
    parser.add_argument(
        "--sample-image", metavar="IMAGE", help="the picture to run (default: the demo's)"
    )
    add_pixel_range(parser)
    parser.add_argument(
        "--forward-only",
        action="append",
        default=[],
        metavar="NAME",
        help="an operator or layer class to draw no node for, as with view; may be repeated",
    )
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    require_detectron2()

    from d2trace.analysis.inspection import inspect_model

    inspection = inspect_model(
        args.config,
        graph=args.graph,
        depth=args.depth,
        sample_image=args.sample_image,
        pixel_range=args.pixel_range,
        forward_only=args.forward_only,
        progress=lambda message: print(message, file=sys.stderr),
        **model_keywords(args),
    )
    print(inspection)
    return 0
