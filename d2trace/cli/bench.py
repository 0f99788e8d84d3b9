"""`d2trace bench`: an artifact's speed, memory and load time beside eager detectron2's."""

import argparse
import os
from functools import partial

from d2trace.cli.console import Progress
from d2trace.cli.model_options import add_model_arguments
from d2trace.errors import D2TraceError, InputError
from d2trace.verify.original import reference_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("artifact", metavar="DIR", help="the model options default to what it was exported from")
    add("--image", metavar="IMAGE", help="a typical image (default: a drawn one, 480x640)")
    add("--threads", type=int, default=os.cpu_count(), help="for both sides (default: all cores)")
    add("--rounds", type=int, default=7)
    add("--device", default="cpu", help="for both sides")
    add("--no-eager", action="store_true", help="time the artifact alone; needs no detectron2")
    add_model_arguments(parser, required=False)


def run(args: argparse.Namespace) -> int:
    from d2trace.bench import contenders
    from d2trace.bench.race import Contender, race, table
    from d2trace.runtime.images import read_image
    from d2trace.runtime.predictor import load
    from d2trace.verify.scenes import drawn_scene

    if args.threads < 1 or args.rounds < 1:
        raise InputError("--threads and --rounds must be 1 or more")
    manifest = load(args.artifact, device=args.device).manifest
    height, width = manifest.static or (480, 640)
    image = read_image(args.image) if args.image else drawn_scene(height, width)
    entries: dict[str, Contender] = {}
    if not args.no_eager:
        reference_for(args, manifest)  # here, bad input gets its own message and exit status
        make_reference = partial(reference_for, args, manifest)
        entries["eager detectron2"] = partial(contenders.eager, make_reference, device=args.device)
    name = f"{manifest.format}, {manifest.precision}"
    name += f", a batch of {manifest.batch}" if manifest.batch else ""
    entries[name] = partial(contenders.artifact, args.artifact, device=args.device)
    results = race(entries, image, args.threads, args.rounds, Progress())
    print(f"{image.shape[0]}x{image.shape[1]}, {args.threads} threads, image to boxes and masks\n")
    print(table(results))
    if failed := [name for name, result in results.items() if result.error]:
        raise D2TraceError(f"{failed[0]} did not run: {results[failed[0]].error}")
    return 0
