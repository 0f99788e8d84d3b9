"""Parses the command line and turns errors into exit statuses."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from d2trace import __version__
from d2trace.cli.console import hide_false_alarms, notes_on_stderr, write_any_text
from d2trace.cli.patterns import expanded
from d2trace.errors import D2TraceError
from d2trace.machine import core_limit
from d2trace.models.config.imports import prepare_imports

# Each is a module here with `add_arguments(parser)` and `run(args) -> int`. They import heavy
# libraries inside `run`, so that --help is instant.
COMMANDS = {
    "trace": "export a detectron2 model, and verify the export",
    "export": "the same as trace",
    "convert": "turn a GraphModule artifact into another format or precision",
    "predict": "run an artifact on images and videos",
    "verify": "compare an artifact with eager detectron2",
    "eval": "measure AP, mIoU or PQ of artifacts",
    "inspect": "list and draw a model's layers",
    "bench": "time artifacts beside eager detectron2",
    "tune": "find the fastest artifact within a budget of accuracy",
    "serve": "answer HTTP requests with an artifact",
    "triton": "write a model repository for Triton",
}


def parser_for(name: str) -> argparse.ArgumentParser:
    command = import_module(f"d2trace.cli.{'trace' if name == 'export' else name}")
    parser = argparse.ArgumentParser(prog=f"d2trace {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    parser.add_argument("--traceback", action="store_true", help="show an error's full traceback")
    parser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    write_any_text()
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None and sys.platform == "win32":
        words = expanded(words)
    if argv is None and (cores := core_limit()):  # torch counts the host's as it is imported
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))
    parser = argparse.ArgumentParser(
        prog="d2trace",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        usage="d2trace COMMAND [options]",
        epilog="\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items()),
    )
    parser.add_argument("--version", action="version", version=f"d2trace {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    name = parser.parse_args(words[:1]).command

    args = parser_for(name).parse_intermixed_args(words[1:])
    hide_false_alarms()
    try:
        with notes_on_stderr():
            if "imports" in args:  # before a command imports detectron2, of which it may be a fork
                prepare_imports(args.imports, args.without)
            return args.run(args)
    except (D2TraceError, OSError) as error:
        if args.traceback:
            traceback.print_exc()
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status if isinstance(error, D2TraceError) else 2
    except Exception as error:
        if args.traceback:
            raise
        print(f"error: {_unforeseen(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def _unforeseen(error: Exception) -> str:
    cause = f"{type(error).__name__}: {error}".strip(" :\n")
    if isinstance(error, MemoryError) or "allocate memory" in cause:
        return f"out of memory ({cause})\n  Use smaller images or --tile, or a larger machine."
    if isinstance(error, ImportError):
        return f"{cause}\n  Install or repair that package; --traceback shows what imports it."
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    return (
        f"{cause}\n  This was not foreseen, at {frame.f_code.co_filename}:{line}. "
        "--traceback shows how it came about."
    )
