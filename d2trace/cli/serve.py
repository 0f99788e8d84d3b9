"""`d2trace serve`: answer HTTP requests with an artifact."""

import argparse

from d2trace.cli.model_options import add_input
from d2trace.cli.predict import add_load_arguments, add_pool_arguments
from d2trace.cli.values import keywords
from d2trace.serving.limits import Limits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Limits()
    add("artifact", metavar="DIR", help="the folder that `d2trace trace` wrote")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--name", default="model", help="the model's name under /v2 (default: %(default)s)")
    add(
        "--max-megabytes",
        type=float,
        default=usual.megabytes,
        metavar="MB",
        help="of a request (default: %(default)s)",
    )
    add(
        "--max-megapixels",
        type=float,
        default=usual.megapixels,
        metavar="MP",
        help="of an image, and of all that run at one time (default: %(default)s)",
    )
    add(
        "--max-queue",
        type=int,
        default=usual.queue,
        metavar="N",
        help="requests that may wait; more get 503 (default: %(default)s)",
    )
    add_input(parser, "a further input of the graph, for the requests that bring none")
    add_load_arguments(parser)
    add_pool_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from d2trace.serving.run import serve

    limits = Limits(args.max_megabytes, args.max_megapixels, args.max_queue)
    serve(limits=limits, **keywords(args, "max_megabytes", "max_megapixels", "max_queue"))
    return 0
