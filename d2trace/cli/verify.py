"""`d2trace verify`: checks an artifact again, on this machine and with further images."""

import argparse

from d2trace.cli.artifacts import add_report, print_report
from d2trace.cli.model_options import add_model_arguments, add_sample_images
from d2trace.cli.values import keywords
from d2trace.progress import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("artifact", metavar="DIR", help="the model options default to what it was exported from")
    add_sample_images(parser)
    add("--device", default="cpu", help="where the artifact runs; the reference stays on the CPU")
    add("--max-loss", type=float, metavar="L", help="below fp32 (default: as at export)")
    add(
        "--recorded",
        action="store_true",
        help="against results stored at export; needs no detectron2",
    )
    add_report(parser)
    add_model_arguments(parser, required=False)


def run(args: argparse.Namespace) -> int:
    from d2trace.verify.report import describe
    from d2trace.workflows.verify import verify_artifact

    report = verify_artifact(model=args.config, progress=Progress(), **keywords(args, "config"))
    print(describe(report))
    print_report(args)
    return 0
