"""The options that name a model, shared by the commands that build one."""

import argparse
import os
from typing import Any

from d2trace.cli import values
from d2trace.settings import ModelOptions, pick


class _Collect(argparse.Action):
    def __call__(self, parser: Any, args: Any, pair: Any, _flag: Any = None) -> None:
        if pair[0] in (known := getattr(args, self.dest) or {}):
            parser.error(f"--input gives {pair[0]!r} twice")
        setattr(args, self.dest, known | dict([pair]))


def add_model_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Call this after adding the command's own positional arguments."""
    add = (group := parser.add_argument_group("model")).add_argument
    add(
        "--config",
        "--config-file",
        required=required,
        help="a training folder, a .yaml or .py file, a model-zoo name, or a preset such as demo",
    )
    add(
        "--weights",
        metavar="FILE_OR_URL",
        help="the checkpoint (default: the folder's, the zoo's or the preset's, else the config's)",
    )
    add(
        "--random-weights", action="store_true", help="use seeded random weights, to try things out"
    )
    add("--ema", action="store_true", help="use the checkpoint's averaged (EMA) weights")
    add(
        "--class-names",
        metavar="A,B,C_OR_FILE",
        help="the names, a COCO file, or a file with one on each line",
    )
    add(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="FOLDER_OR_MODULE",
        help="your project's folder, or a module or file of it to import; may be repeated",
    )
    add(
        "--without",
        action="append",
        default=[],
        metavar="MODULE",
        help="import your code although this module, such as a CUDA extension, is missing",
    )
    add_input(
        group,
        "a further input of the model: a text or JSON to fix, or a .npy file for a tensor",
        metavar="KEY=VALUE",
    )
    add(
        "--trust-code",
        action="store_true",
        help="let the YAML file, the checkpoint, and a torchscript or aoti artifact run code",
    )
    add(
        "overrides",
        nargs="*",
        default=[],
        metavar="KEY VALUE",
        help="config overrides: KEY VALUE for YAML, key=value for Python configs",
    )


def add_input(
    parser: argparse._ActionsContainer,
    purpose: str = "a further input of the graph, which serves all images",
    dest: str = "inputs",
    metavar: str = "KEY=FILE.npy",
) -> None:
    parser.add_argument(
        "--input",
        dest=dest,
        type=values.named_value,
        action=_Collect,
        metavar=metavar,
        help=f"{purpose}; may be repeated",
    )


def add_pixel_range(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--pixel-range",
        type=values.pixel_range,
        metavar="LOW,HIGH",
        help="black and white in the images given, if their depth is not the model's",
    )


def add_sample_images(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--sample-image",
        dest="sample_images",
        action="append",
        default=[],
        metavar="IMAGE",
        help="check on this image too, or on up to 20 of a folder; may be repeated",
    )
    add_pixel_range(parser)


def model_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `build_model`, which are all of these options but `--config`."""
    return dict(vars(pick(ModelOptions, args)))


def artifacts_named(args: argparse.Namespace) -> list[str]:
    """For commands that take several. The parser has put all but the first among the overrides."""
    folders = [args.artifact]
    while args.overrides and (
        os.path.isdir(word := args.overrides[0]) or "/" in word.split("=")[0]
    ):
        folders.append(args.overrides.pop(0))
    return folders
