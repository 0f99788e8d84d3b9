"""`d2trace trace`: from a config to a verified artifact."""

import argparse
import shlex
import time
from pathlib import Path

from d2trace.cli.console import Progress, size_in_words
from d2trace.cli.model_options import add_model_arguments, model_from_arguments
from d2trace.errors import InputError
from d2trace.formats import FORMATS, get_format, optional_passes


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    if not (height.isdigit() and width.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is not HEIGHTxWIDTH, such as 640x640")
    return int(height), int(width)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("artifact").add_argument
    add("--output", default="out", metavar="DIR", help="where to publish it (default: out)")
    add("--format", default="graphmodule", metavar="FORMAT", help=" | ".join(FORMATS))
    add("--paste-masks", action="store_true", help="give full-size masks from the graph")
    add("--features", action="store_true", help="add a feature vector for each detection")
    add("--batch", type=int, metavar="N", help="take N images of one size at a time")
    add("--static", type=_size, metavar="HxW", help="fix all input and output shapes")
    add("--score-threshold", type=float, metavar="S", help="in place of the config's")
    add("--part", metavar="PATH", help="save one part, such as backbone, as a trainable graph")

    add = parser.add_argument_group("speed").add_argument
    add("--precision", default="fp32", choices=("fp32", "fp16", "int8"))
    add("--calibrate", metavar="FOLDER", help="typical images, for int8")
    add("--target", default="cpu", choices=("cpu", "gpu"), help="gpu leaves out CPU-only tuning")
    add("--skip-pass", action="append", default=[], choices=optional_passes(), metavar="PASS")

    add = parser.add_argument_group("verification").add_argument
    add("--sample-image", action="append", default=[], metavar="IMAGE", help="may be repeated")
    add("--no-verify", action="store_true")
    add("--max-loss", type=float, metavar="L", help="for int8 and fp16 (default: 0.15)")
    add("--run-eval", action="store_true", help="then measure AP on the config's test set")
    add("--export-method", metavar="METHOD", help="accepted from export_model.py; has no effect")


def run(args: argparse.Namespace) -> int:
    started, progress = time.monotonic(), Progress()
    if "caffe2" in args.format or "caffe2" in (args.export_method or ""):
        raise InputError(
            "Caffe2 was removed from torch, and d2trace does not export to it\n"
            "  Use --format onnx without --export-method: the file needs no Caffe2 operators."
        )
    if args.export_method not in (None, "tracing", "scripting"):
        raise InputError(f"unknown export method {args.export_method!r}\n  Leave the option out.")
    get_format(args.format)
    if args.part is not None and (args.format, args.precision) != ("graphmodule", "fp32"):
        raise InputError("a part is saved as a GraphModule\n  Leave out --format and --precision.")

    progress("building the model")
    model = model_from_arguments(args)
    if args.part is not None:
        from d2trace.verify.part import save_part

        return save_part(model, args.part, Path(args.output))

    from d2trace.api import export
    from d2trace.cli.run_eval import print_scores, test_set_of
    from d2trace.verify.report import describe

    test_set = test_set_of(args) if args.run_eval else None
    manifest = export(
        model,
        args.output,
        format=args.format,
        sample_images=args.sample_image,
        verify=not args.no_verify,
        paste_masks=args.paste_masks,
        features=args.features,
        batch=args.batch,
        static=args.static,
        score_threshold=args.score_threshold,
        precision=args.precision,
        calibrate=args.calibrate,
        max_loss=args.max_loss,
        target=args.target,
        skip_passes=args.skip_pass,
        progress=progress,
    )
    files = [Path(args.output, name) for name in manifest.checksums]
    size = size_in_words(sum(file.stat().st_size for file in files))
    weights = ", RANDOM weights" if manifest.source.get("random_weights") else ""
    main_file = Path(args.output, get_format(args.format).files[0])
    print(f"wrote {main_file} ({size}{weights}) in {time.monotonic() - started:.0f} s")
    print(describe(manifest.verification))
    if test_set is not None:
        print_scores(args.output, *test_set)
    image = args.sample_image[0] if args.sample_image else "IMAGE"
    print("next:", shlex.join(["d2trace", "predict", args.output, image, "--draw", "pictures"]))
    return 0
