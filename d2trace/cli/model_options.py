"""The options that name a model, shared by the commands that build one."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from d2trace.cli import values
from d2trace.models.user_code import make_findable

if TYPE_CHECKING:
    from torch import nn


def add_model_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Call this after adding the command's own positional arguments."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--config",
        "--config-file",
        required=required,
        help="a .yaml or .py file, a model-zoo name, or a preset such as demo",
    )
    group.add_argument(
        "--weights",
        metavar="FILE_OR_URL",
        help="the checkpoint (default: the trained one of a zoo name or preset, else the config's)",
    )
    group.add_argument(
        "--random-weights", action="store_true", help="use seeded random weights, to try things out"
    )
    group.add_argument(
        "--ema", action="store_true", help="use the checkpoint's averaged (EMA) weights"
    )
    group.add_argument(
        "--class-names", metavar="A,B,C_OR_FILE", help="the names, or a file with one on each line"
    )
    group.add_argument(
        "--import",
        dest="imports",
        type=_findable,
        action="append",
        default=[],
        metavar="MODULE_OR_FILE",
        help="import your code first, and call its add_*_config(cfg); may be repeated",
    )
    group.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="MODULE",
        help="import your code although this module, such as a CUDA extension, is missing",
    )
    group.add_argument(
        "--trust-code",
        action="store_true",
        help="let the YAML file, the checkpoint, and a torchscript or aoti artifact run code",
    )
    group.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="KEY VALUE",
        help="config overrides: KEY VALUE for YAML, key=value for Python configs",
    )


def add_pixel_range(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--pixel-range",
        type=values.pixel_range,
        metavar="LOW,HIGH",
        help="black and white in the images given, if their depth is not the model's",
    )


def _findable(name: str) -> str:
    """Commands import detectron2 right after parsing, and a project may bring its own copy."""
    make_findable(name)
    return name


def model_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `build_model`, which are all of these options but `--config`."""
    names = "weights overrides random_weights imports trust_code class_names ema without"
    return {name: getattr(args, name) for name in names.split()}


def artifacts_named(args: argparse.Namespace) -> list[str]:
    """For commands that take several. The parser has put all but the first among the overrides."""
    folders = [args.artifact]
    while args.overrides and (
        os.path.isdir(word := args.overrides[0]) or "/" in word.split("=")[0]
    ):
        folders.append(args.overrides.pop(0))
    return folders


def model_from_arguments(args: argparse.Namespace) -> "nn.Module":
    from d2trace.models.build import build_model

    return build_model(args.config, **model_keywords(args))
