"""`d2trace predict`: run an artifact over images and folders."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="DIR", help="the folder that `d2trace trace` wrote")
    parser.add_argument("inputs", nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="JSON Lines if it ends in .jsonl, COCO results if in .json; an interrupted run "
        "resumes when repeated (default: JSON Lines on stdout)",
    )
    parser.add_argument("--draw", type=Path, metavar="FOLDER", help="write pictures here")
    parser.add_argument(
        "--densepose",
        metavar="STYLE",
        help="make the pictures show the body parts alone: parula, viridis, labels or iuv",
    )
    parser.add_argument(
        "--annotations", type=Path, metavar="JSON", help="take the ids of COCO results from here"
    )
    add_run_arguments(parser)
    parser.add_argument(
        "--score-threshold", type=float, metavar="S", help="default: the one it was exported with"
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """The options shared with `d2trace eval`."""
    parser.add_argument(
        "--category-ids",
        type=_integers,
        metavar="1,2,3",
        help="the category id in --annotations of each class (default: match by name)",
    )
    parser.add_argument(
        "--proposals",
        type=Path,
        metavar="JSON",
        help='for Fast R-CNN: {"image.jpg": [[x0, y0, x1, y1], ...], ...}',
    )
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda, cuda:1, ...")
    parser.add_argument("--threads", type=int, metavar="N", help="default: the runtime's choice")


def run(args: argparse.Namespace) -> int:
    from d2trace.bulk.run import predict

    outcome = predict(
        args.artifact,
        args.inputs,
        json=args.json or sys.stdout,
        draw=args.draw,
        densepose=args.densepose,
        annotations=args.annotations,
        category_ids=args.category_ids,
        proposals=args.proposals,
        device=args.device,
        threads=args.threads,
        score_threshold=args.score_threshold,
    )
    summary = [f"{outcome.done} of {outcome.total} images done"]
    if outcome.resumed:
        summary.append(f"{outcome.resumed} of them by an earlier run")
    if outcome.done:
        places = {"results": args.json, "pictures": args.draw}
        summary += [f"{what} in {place}" for what, place in places.items() if place]
    print(", ".join(summary), file=sys.stderr)
    return outcome.exit_status


def _integers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ids such as 1,2,3, not {text!r}") from None
