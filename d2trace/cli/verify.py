"""`d2trace verify`: checks an artifact again, on this machine and with further images."""

import argparse

from d2trace.cli.console import Progress
from d2trace.cli.model_options import add_model_arguments
from d2trace.verify.original import reference_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("artifact", metavar="DIR", help="the model options default to what it was exported from")
    add("--sample-image", action="append", default=[], metavar="IMAGE", help="may be repeated")
    add("--device", default="cpu", help="where the artifact runs; the reference stays on the CPU")
    add("--max-loss", type=float, metavar="L", help="for int8 and fp16 (default: as at export)")
    add_model_arguments(parser, required=False)


def run(args: argparse.Namespace) -> int:
    from d2trace.runtime.predictor import Predictor, load

    progress, predictor = Progress(), load(args.artifact, device=args.device)
    manifest = predictor.manifest
    progress("building the model")
    reference = reference_for(args, manifest)

    from d2trace.verify.report import describe
    from d2trace.verify.samples import read_samples
    from d2trace.verify.suite import Suite

    def open_candidate(threshold: float | None) -> Predictor:
        if threshold is None:
            return predictor
        return load(args.artifact, device=args.device, score_threshold=threshold)

    limit = (
        (manifest.verification or {}).get("max_loss") if args.max_loss is None else args.max_loss
    )
    suite = Suite(reference, manifest, progress)
    print(describe(suite.run(open_candidate, read_samples(args.sample_image), limit)))
    return 0
