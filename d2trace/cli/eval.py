"""`d2trace eval`: AP, mIoU or PQ of an artifact, and of the eager model beside it."""

import argparse
import json

from d2trace.cli.artifacts import add_report, print_report
from d2trace.cli.model_options import add_model_arguments, artifacts_named
from d2trace.cli.predict import add_run_arguments
from d2trace.cli.values import keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("artifact", metavar="DIR", help="an artifact; name several to compare them")
    add(
        "--annotations",
        required=True,
        metavar="LABELS",
        help="a COCO file of objects, a panoptic one, or a folder of label maps",
    )
    add("--images", required=True, metavar="FOLDER", help="where each file_name starts from")
    add(
        "--keypoint-sigmas",
        type=_numbers,
        metavar="S,S,...",
        help="the OKS sigma of each keypoint (default: COCO's 17)",
    )
    add(
        "--max-detections",
        type=int,
        metavar="N",
        help="how many of each class count in an image (default: all; COCO's benchmark has 100)",
    )
    add("--as-json", action="store_true", help="print JSON instead of a table")
    add_report(parser)
    add_run_arguments(parser)
    add_model_arguments(parser, required=False)


def run(args: argparse.Namespace) -> int:
    from d2trace.evaluation.coco_ap import format_scores
    from d2trace.workflows.evaluate import evaluate

    folders = artifacts_named(args)
    scores = evaluate(folders, **keywords(args, "artifact", "as_json"))
    print(json.dumps(scores, indent=2) if args.as_json else format_scores(scores))
    print_report(args)
    return 0


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers and commas, not {text!r}") from None
