"""`d2trace predict`: run an artifact over images, folders and videos."""

import argparse
import sys
from pathlib import Path

from d2trace.cli import values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="DIR", help="the folder that `d2trace trace` wrote")
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="an image, a folder of images or a video"
    )
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="JSON Lines if it ends in .jsonl, COCO results if in .json; an interrupted run "
        "resumes when repeated (default: JSON Lines on stdout)",
    )
    parser.add_argument("--csv", type=Path, metavar="FILE", help="a row for each detection")
    parser.add_argument(
        "--dataset",
        type=Path,
        metavar="JSON",
        help="a COCO data set with polygons, for labelling tools",
    )
    parser.add_argument("--draw", type=Path, metavar="FOLDER", help="write pictures here")
    parser.add_argument(
        "--draw-threshold",
        type=float,
        metavar="S",
        help="the least score in pictures and --dataset (default: --score-threshold, or else 0.5)",
    )
    parser.add_argument(
        "--densepose",
        metavar="STYLE",
        help="make the pictures show the body parts alone: parula, viridis, labels or iuv",
    )
    parser.add_argument(
        "--annotations", type=Path, metavar="JSON", help="take the ids of COCO results from here"
    )
    add_run_arguments(parser)
    add_team_arguments(parser)


def add_team_arguments(parser: argparse.ArgumentParser) -> None:
    """The options shared with `d2trace serve`."""
    parser.add_argument(
        "--score-threshold", type=float, metavar="S", help="default: the one it was exported with"
    )
    parser.add_argument(
        "--workers", type=int, metavar="N", help="images in flight (default: 2 to 4 on a CPU)"
    )
    parser.add_argument(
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
    parser.add_argument(
        "--tile",
        type=values.size_or_side,
        metavar="HxW",
        help="run large images in tiles of this size",
    )
    parser.add_argument(
        "--overlap", type=float, metavar="SHARE", help="of neighbouring tiles (default: 0.25)"
    )
    parser.add_argument(
        "--pixel-range",
        type=values.pixel_range,
        metavar="LOW,HIGH",
        help="the values that mean black and white in images of more than 8 bits, such as 0,4095",
    )
    parser.add_argument(
        "--device", default="cpu", help="cpu (default), cuda, cuda:1, tensorrt, ..."
    )
    parser.add_argument("--threads", type=int, metavar="N", help="default: the runtime's choice")


def run(args: argparse.Namespace) -> int:
    from d2trace.bulk.run import predict

    outcome = predict(
        args.artifact,
        args.inputs,
        json=args.json or (None if args.csv or args.dataset else sys.stdout),
        csv=args.csv,
        dataset=args.dataset,
        draw=args.draw,
        draw_threshold=args.draw_threshold,
        tile=args.tile,
        overlap=args.overlap,
        workers=args.workers,
        densepose=args.densepose,
        annotations=args.annotations,
        category_ids=args.category_ids,
        proposals=args.proposals,
        device=args.device,
        threads=args.threads,
        score_threshold=args.score_threshold,
        pixel_range=args.pixel_range,
        trust_code=args.trust_code,
    )
    summary = [f"{outcome.done} of {outcome.total} images done"]
    if outcome.resumed:
        summary.append(f"{outcome.resumed} of them by an earlier run")
    if outcome.done:
        places = {
            "results": args.json,
            "table": args.csv,
            "data set": args.dataset,
            "pictures": args.draw,
        }
        summary += [f"{what} in {place}" for what, place in places.items() if place]
    print(", ".join(summary), file=sys.stderr)
    for name, count in outcome.counts.most_common():
        print(f"{count:9,} {name if name.isprintable() else ascii(name)}", file=sys.stderr)
    return outcome.exit_status
