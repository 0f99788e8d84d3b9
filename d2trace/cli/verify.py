"""`d2trace verify`: checks an artifact again, on this machine and with further images."""

import argparse

from d2trace.cli.console import Progress
from d2trace.cli.model_options import add_model_arguments, add_pixel_range, model_keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("artifact", metavar="DIR", help="the model options default to what it was exported from")
    add(
        "--sample-image",
        action="append",
        default=[],
        metavar="IMAGE",
        help="check on it too; may be repeated",
    )
    add_pixel_range(parser)
    add("--device", default="cpu", help="where the artifact runs; the reference stays on the CPU")
    add("--max-loss", type=float, metavar="L", help="below fp32 (default: as at export)")
    add(
        "--recorded",
        action="store_true",
        help="against results stored at export; needs no detectron2",
    )
    add_model_arguments(parser, required=False)


def run(args: argparse.Namespace) -> int:
    from d2trace.recheck import verify_artifact
    from d2trace.verify.report import describe

    report = verify_artifact(
        args.artifact,
        args.config,
        sample_images=args.sample_image,
        pixel_range=args.pixel_range,
        device=args.device,
        max_loss=args.max_loss,
        recorded=args.recorded,
        progress=Progress(),
        **model_keywords(args),
    )
    print(describe(report))
    return 0
