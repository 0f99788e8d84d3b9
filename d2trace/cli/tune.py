"""`d2trace tune`: the fastest artifact within a budget of accuracy."""

import argparse
import gc
from typing import Any

from d2trace.cli.artifacts import add_report, print_report
from d2trace.cli.model_options import add_model_arguments, add_pixel_range
from d2trace.cli.values import integers, keywords
from d2trace.formats import FORMATS, get_format
from d2trace.models.zoo import require_detectron2
from d2trace.progress import Progress
from d2trace.settings import PRECISIONS
from d2trace.shell import typed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--images", required=True, metavar="FOLDER", help="images that training did not see")
    add("--annotations", metavar="LABELS", help="as for `eval` (default: the model's own results)")
    add("--category-ids", type=integers, metavar="1,2,3", help="as for `d2trace eval`")
    add_pixel_range(parser)
    add("--output", default="out", metavar="DIR", help="where to publish it (default: out)")
    add(
        "--max-ap-loss",
        type=float,
        default=0.5,
        metavar="AP",
        help="in points of AP, mIoU or PQ (default: 0.5)",
    )
    add("--max-images", type=int, default=150, metavar="N", help="to use (default: 150)")
    add("--time-limit", type=float, metavar="MINUTES", help="try fewer candidates to keep to it")
    only = "try only this one; may be repeated"
    several: dict[str, Any] = {"action": "append", "default": [], "help": only}
    add("--format", dest="formats", metavar="FORMAT", choices=list(FORMATS), **several)
    add("--precision", dest="precisions", metavar="PRECISION", choices=PRECISIONS, **several)
    add("--threads", type=int, metavar="N", help="that you will run it on (default: all cores)")
    add_report(parser)


def run(args: argparse.Namespace) -> int:
    require_detectron2()
    gc.set_threshold(100_000)  # as for `d2trace trace`

    from d2trace.workflows.tuning.report import summary
    from d2trace.workflows.tuning.run import tune

    manifest = tune(args.config, progress=Progress(), **keywords(args, "config"))
    print(summary(manifest.tuning or {}))
    print_report(args)
    words = ["d2trace", "predict", args.output, args.images, "--draw", "pictures"]
    words += ["--trust-code"] * get_format(manifest.format).is_code
    words += ["--pixel-range={:g},{:g}".format(*args.pixel_range)] if args.pixel_range else []
    print("next:", typed(*words))
    return 0
