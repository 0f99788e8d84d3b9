"""`d2trace eval`: COCO AP of an artifact, and of the eager model beside it."""

import argparse
import json

from d2trace.cli.model_options import add_model_arguments, artifacts_named, model_keywords
from d2trace.cli.predict import add_run_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="DIR", help="an artifact; name several to compare them")
    parser.add_argument(
        "--annotations", required=True, metavar="JSON", help="the labels, in COCO format"
    )
    parser.add_argument(
        "--images", required=True, metavar="FOLDER", help="where each file_name starts from"
    )
    parser.add_argument(
        "--keypoint-sigmas",
        type=_numbers,
        metavar="S,S,...",
        help="the OKS sigma of each keypoint (default: COCO's 17)",
    )
    parser.add_argument(
        "--max-detections",
        type=int,
        metavar="N",
        help="how many of each class count in an image (default: all; COCO's benchmark has 100)",
    )
    parser.add_argument("--as-json", action="store_true", help="print JSON instead of a table")
    add_run_arguments(parser)
    add_model_arguments(parser, required=False)


def run(args: argparse.Namespace) -> int:
    from d2trace.accuracy import evaluate
    from d2trace.evaluation.coco_ap import format_scores

    scores = evaluate(
        artifacts_named(args),
        args.annotations,
        args.images,
        category_ids=args.category_ids,
        proposals=args.proposals,
        keypoint_sigmas=args.keypoint_sigmas,
        max_detections=args.max_detections,
        tile=args.tile,
        overlap=args.overlap,
        pixel_range=args.pixel_range,
        device=args.device,
        threads=args.threads,
        config=args.config,
        **model_keywords(args),
    )
    print(json.dumps(scores, indent=2) if args.as_json else format_scores(scores))
    return 0


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers and commas, not {text!r}") from None
