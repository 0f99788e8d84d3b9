"""`d2trace bench`: an artifact's speed, memory and load time beside eager detectron2's."""

import argparse

from d2trace.cli.model_options import add_model_arguments, add_pixel_range, artifacts_named
from d2trace.cli.values import keywords
from d2trace.errors import D2TraceError
from d2trace.progress import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("artifact", metavar="DIR", help="an artifact, or several; eager is the first one's model")
    add("--image", metavar="IMAGE", help="a typical image (default: a drawn one, 480x640)")
    add_pixel_range(parser)
    add("--threads", type=int, help="for both sides (default: all cores)")
    add("--rounds", type=int, default=7, help="timed runs of each side (default: 7)")
    add("--device", default="cpu", help="for both sides")
    add(
        "--no-eager",
        dest="eager",
        action="store_false",
        help="time the artifact alone; needs no detectron2",
    )
    add_model_arguments(parser, required=False)


def run(args: argparse.Namespace) -> int:
    from d2trace.workflows.bench.run import benchmark
    from d2trace.workflows.bench.timing import table

    folders = artifacts_named(args)
    results = benchmark(folders, progress=Progress(), **keywords(args, "artifact"))
    print(table(results))
    if failed := [name for name, result in results.items() if result.error]:
        raise D2TraceError(f"{failed[0]} did not run: {results[failed[0]].error}")
    return 0
