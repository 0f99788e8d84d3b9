"""`d2trace inspect`: list a model's layers, and draw how they connect."""

import argparse
import sys
from functools import partial
from pathlib import Path

from d2trace.cli.model_options import add_model_arguments, add_pixel_range
from d2trace.cli.values import keywords
from d2trace.models.zoo import require_detectron2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--graph", type=Path, metavar="FILE", help="draw a .svg, .png, .pdf or .dot")
    add("--depth", type=int, default=3, help="how many parts of a module path to show (default: 3)")
    add("--sample-image", metavar="IMAGE", help="the picture to run (default: the demo's)")
    add_pixel_range(parser)
    add(
        "--forward-only",
        action="append",
        default=[],
        metavar="NAME",
        help="an operator or layer class to draw no node for, as with view; may be repeated",
    )
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    require_detectron2()

    from d2trace.workflows.inspection.run import inspect_model

    say = partial(print, file=sys.stderr)
    inspection = inspect_model(args.config, progress=say, **keywords(args, "config"))
    print(inspection)
    return 0
