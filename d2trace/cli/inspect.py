"""`d2trace inspect`: list a model's layers, and draw how they connect."""

import argparse
import sys
from functools import partial
from pathlib import Path

from d2trace.cli.model_options import add_model_arguments, model_from_arguments
from d2trace.errors import InputError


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
    parser.add_argument(
        "--forward-only",
        action="append",
        default=[],
        metavar="NAME",
        help="an operator or layer class to draw no node for, as with view; may be repeated",
    )
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from d2trace.analysis import picture, samples
    from d2trace.analysis.flops import count_flops
    from d2trace.analysis.layer_graph import follow
    from d2trace.analysis.table import layer_table
    from d2trace.runtime.images import read_image

    if args.depth < 1:
        raise InputError(f"--depth must be at least 1, not {args.depth}")
    if args.graph:
        picture.check_destination(args.graph)
    pixels = read_image(args.sample_image or samples.DEMO_PICTURE)
    model = model_from_arguments(args)
    image, network = samples.network_input(model, pixels), partial(samples.run_network, model)
    print("following the layers", file=sys.stderr)
    graph = follow(model, network, image, args.depth, args.forward_only)
    print("counting FLOPs", file=sys.stderr)
    print(layer_table(model, graph, count_flops(model, network, image)))
    if args.graph:
        picture.draw(graph, args.graph)
        print(f"drew {args.graph}", file=sys.stderr)
    return 0
