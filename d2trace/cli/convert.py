"""`d2trace convert`: from a GraphModule artifact to another format or precision."""

import argparse
import gc
import time

from d2trace.cli import values
from d2trace.cli.artifacts import add_check_options, add_speed_options, next_step, print_summary
from d2trace.cli.model_options import add_input, add_sample_images
from d2trace.formats import FORMATS
from d2trace.formats.base import require_extra
from d2trace.progress import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="DIR", help="an artifact in the format graphmodule")
    add("--format", required=True, metavar="FORMAT", help=" | ".join(FORMATS))
    add("--output", required=True, metavar="DIR", help="where to publish the result")
    add("--score-threshold", type=float, metavar="S", help="in place of the source's")
    add("--trust-code", action="store_true", help="open a source that holds code")
    add_speed_options(parser)
    add_sample_images(group := parser.add_argument_group("verification"))
    add_input(group, "an example of a further input, to calibrate and verify with")
    add_check_options(group)


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    require_extra("torch", "torch", "torchvision")
    gc.set_threshold(100_000)  # as for `trace`

    from d2trace.workflows.convert import convert

    manifest = convert(progress=Progress(), **values.keywords(args))
    print_summary(manifest, args.output, started)
    print(next_step(manifest, args))
    return 0
