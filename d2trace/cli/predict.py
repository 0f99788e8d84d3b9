"""`d2trace predict`: run an artifact over images, folders and videos."""

import argparse
import sys
from pathlib import Path

from d2trace.cli import values
from d2trace.cli.model_options import add_input
from d2trace.cli.values import keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("artifact", metavar="DIR", help="the folder that `d2trace trace` wrote")
    add("inputs", nargs="+", metavar="INPUT", help="an image, a folder of images or a video")
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="JSON Lines if it ends in .jsonl, COCO results if in .json; an interrupted run "
        "resumes when repeated (default: JSON Lines on stdout)",
    )
    add("--csv", type=Path, metavar="FILE", help="a row for each detection")
    add(
        "--dataset",
        type=Path,
        metavar="JSON",
        help="a COCO data set with polygons, for labelling tools",
    )
    add("--draw", type=Path, metavar="FOLDER", help="write pictures here")
    add("--masks", type=Path, metavar="FOLDER", help="write a label map of each image here, as PNG")
    add(
        "--draw-threshold",
        type=float,
        metavar="S",
        help="least score in pictures, --masks and --dataset (default: --score-threshold, or 0.5)",
    )
    add(
        "--densepose",
        metavar="STYLE",
        help="make the pictures show the body parts alone: parula, viridis, labels or iuv",
    )
    add("--annotations", type=Path, metavar="JSON", help="take the ids of COCO results from here")
    add_input(parser, dest="further_inputs")
    add_run_arguments(parser)
    add_pool_arguments(parser)


def add_pool_arguments(parser: argparse.ArgumentParser) -> None:
    """The options shared with `d2trace serve`."""
    add = parser.add_argument
    add(
        "--score-threshold",
        type=values.thresholds,
        metavar="S",
        help="one, or A=0.7,B=0.3 for those classes (default: the one it was exported with)",
    )
    add("--classes", metavar="A,B", help="keep only the detections of these classes")
    add("--workers", type=int, metavar="N", help="images in flight (default: 2 to 4 on a CPU)")
    add(
        "--trust-code",
        action="store_true",
        help="open a torchscript or aoti artifact, which is code and can do all that you can",
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """The options shared with `d2trace eval`."""
    parser.add_argument(
        "--category-ids",
        type=values.integers,
        metavar="1,2,3",
        help="the category id in --annotations of each class, or none (default: match by name)",
    )
    parser.add_argument(
        "--proposals",
        type=Path,
        metavar="JSON",
        help='for Fast R-CNN: {"image.jpg": [[x0, y0, x1, y1], ...], ...}',
    )
    add_load_arguments(parser)


def add_load_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--tile",
        type=values.size_or_side,
        metavar="HxW",
        help="run large images in tiles of this size",
    )
    add("--overlap", type=float, metavar="SHARE", help="of neighbouring tiles (default: 0.25)")
    add(
        "--pixel-range",
        type=values.pixel_range,
        metavar="LOW,HIGH",
        help="the values that mean black and white in images of more than 8 bits, such as 0,4095",
    )
    add("--device", default="cpu", help="cpu (default), cuda, cuda:1, tensorrt, ...")
    add("--threads", type=int, metavar="N", help="default: the runtime's choice")


def run(args: argparse.Namespace) -> int:
    from d2trace.runtime.bulk.run import predict

    results = args.json or (None if args.csv or args.dataset else sys.stdout)
    outcome = predict(json=results, **keywords(args, "json"))
    summary = [f"{outcome.done} of {outcome.total} images done"]
    if outcome.resumed:
        summary.append(f"{outcome.resumed} of them by an earlier run")
    if outcome.done:
        places = {
            "results": args.json,
            "table": args.csv,
            "data set": args.dataset,
            "pictures": args.draw,
            "label maps": args.masks,
        }
        summary += [f"{what} in {place}" for what, place in places.items() if place]
    print(", ".join(summary), file=sys.stderr)
    for name, count in outcome.counts.most_common():
        print(f"{count:9,} {name if name.isprintable() else ascii(name)}", file=sys.stderr)
    return outcome.exit_status
