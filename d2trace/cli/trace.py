"""`d2trace trace`: from a config to a verified artifact."""

import argparse
import gc
import time
from collections.abc import Collection

from d2trace.cli import values
from d2trace.cli.artifacts import (
    add_check_options,
    add_report,
    add_speed_options,
    next_step,
    print_report,
    print_summary,
)
from d2trace.cli.console import size_in_words
from d2trace.cli.model_options import add_model_arguments, add_sample_images, model_keywords
from d2trace.errors import InputError
from d2trace.formats import FORMATS
from d2trace.models.zoo import require_detectron2
from d2trace.progress import Progress
from d2trace.settings import ModelOptions, pick

_FOR_PICKLES = ("config", "output", "part", "sample_images", "pixel_range", "export_method")
_FOR_ARTIFACTS = ("score_threshold", "target", "skip_passes", "verify", "report")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("artifact").add_argument
    add("--output", default="out", metavar="DIR", help="where to publish it (default: out)")
    add("--format", metavar="FORMAT", help=" | ".join(FORMATS) + " (default: graphmodule)")
    add("--paste-masks", action="store_true", help="give full-size masks from the graph")
    add("--features", action="store_true", help="add a feature vector for each detection")
    add("--class-scores", action="store_true", help="add each detection's scores for all classes")
    add("--batch", type=int, metavar="N", help="take N images of one size at a time")
    add("--static", type=values.size, metavar="HxW", help="fix all input and output shapes")
    add("--score-threshold", type=float, metavar="S", help="in place of the config's")
    add("--part", metavar="PATH", help="one module, such as backbone, as a trainable pickle")
    add("--standalone", action="store_true", help="the part as an artifact, as with --format")

    add_speed_options(parser)
    add = (group := parser.add_argument_group("verification")).add_argument
    add_sample_images(group)
    add(
        "--record-samples",
        action="store_true",
        help="store those images in the artifact, for `verify --recorded`",
    )
    add_check_options(group)
    add_report(group)
    add("--run-eval", action="store_true", help="then measure AP on the config's test set")
    add("--export-method", metavar="METHOD", help="accepted from export_model.py; has no effect")


def run(args: argparse.Namespace) -> int:
    started, progress = time.monotonic(), Progress()
    if "caffe2" in (args.format or "") or "caffe2" in (args.export_method or ""):
        raise InputError(
            "Caffe2 was removed from torch, and d2trace does not export to it\n"
            "  Use --format onnx without --export-method: the file needs no Caffe2 operators."
        )
    if args.export_method not in (None, "tracing", "scripting"):
        raise InputError(f"unknown export method {args.export_method!r}\n  Leave the option out.")
    require_detectron2()
    gc.set_threshold(100_000)  # a trace makes millions of objects; by default 12% goes to this
    if args.part is not None:
        if not (args.format or args.standalone):
            return _save_part(args, progress)
        _refuse_flags(args, ("run_eval", "class_names"), "Leave it out.")
    elif args.standalone:
        raise InputError("--standalone is for a part\n  Add --part PATH, or leave it out.")
    args.format = args.format or "graphmodule"

    from d2trace.workflows.export import export
    from d2trace.workflows.report.file import reporting

    test_set = None
    if args.run_eval:  # asked for before the export, which takes a while
        from d2trace.evaluation.test_set import test_set_of

        test_set = test_set_of(args.config, pick(ModelOptions, args))
    options = values.keywords(args, "config", "standalone", "run_eval", "export_method", "report")
    with reporting(args.report, args.output) as report:
        manifest = export(args.config, progress=progress, report=report, **options)
        print_summary(manifest, args.output, started)
        if test_set is not None:
            from d2trace.evaluation.coco_ap import format_scores
            from d2trace.workflows.evaluate import evaluate

            loading = {"pixel_range": args.pixel_range, "trust_code": True}
            print(format_scores(evaluate(args.output, *test_set, report=report, **loading)))
    print_report(args)
    print(next_step(manifest, args))
    return 0


def _refuse_flags(args: argparse.Namespace, names: Collection[str], advice: str) -> None:
    add_arguments(parser := argparse.ArgumentParser())
    for flag in parser._actions:
        if flag.dest in names and getattr(args, flag.dest) != flag.default:
            raise InputError(f"{flag.option_strings[0]} has no effect on a part\n  {advice}")


def _save_part(args: argparse.Namespace, progress: Progress) -> int:
    options = model_keywords(args)
    others = values.keywords(args, *_FOR_PICKLES, *options.keys() - {"class_names"})
    _refuse_flags(args, _FOR_ARTIFACTS, "Leave it out, or add --standalone.")
    _refuse_flags(args, others, "Leave it out, or leave out --part.")

    from d2trace.workflows.save_part import save_part

    saved = save_part(
        args.config,
        args.part,
        args.output,
        sample_images=args.sample_images,
        pixel_range=args.pixel_range,
        progress=progress,
        **options,
    )
    print(
        f"{saved.file}: {saved.nodes} nodes, {size_in_words(saved.file.stat().st_size)}\n"
        f"Verified in evaluation mode: {saved.values:,} values match eager, "
        f"on {saved.images} images.\n"
        f"Load it with: torch.load({str(saved.file)!r}, weights_only=False)"
    )
    return 0
