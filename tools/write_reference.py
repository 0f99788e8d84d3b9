#!/usr/bin/env python
"""Writes docs/api.md from the docstrings, and docs/options.md from the commands' parsers."""

import argparse
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import d2trace  # noqa: E402
from d2trace.cli.main import COMMANDS, parser_for  # noqa: E402

_MADE = "Made by `tools/write_reference.py`."


def call_of(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    plain = [
        one.replace(annotation=one.empty)
        for one in signature.parameters.values()
        if one.name != "self"
    ]
    return f"`{name}{signature.replace(parameters=plain, return_annotation=signature.empty)}`"


def api() -> Iterator[str]:
    yield f"# Python API\n\n{_MADE} Every name is an attribute of `d2trace`."
    for name in sorted(set(dir(d2trace)) - {"__version__"}, key=str.lower):
        value = getattr(d2trace, name)
        bases = [one for one in getattr(value, "__mro__", ()) if "runtime" in one.__module__]
        members = {key: v for one in [*bases[::-1], value] for key, v in vars(one).items()}
        yield f"## {name}"
        if inspect.isfunction(function := members.get("__init__", value)):
            yield call_of(name, function)
        yield inspect.getdoc(value) or ""
        for member, method in members.items():
            is_public = member == "__call__" or not member.startswith("_")
            if is_public and inspect.isfunction(method) and method.__doc__:
                text = " ".join(method.__doc__.split())
                yield f"- {call_of('.' + member, method)}: {text}"


def option_rows(actions: list[argparse.Action]) -> str:
    rows = ["| option | meaning |", "|---|---|"]
    for one in actions:
        choices = ", ".join(map(str, one.choices or ()))
        text = (one.help or "") % {"default": one.default, "choices": choices}
        text += f" (one of {choices})" if choices and choices not in text else ""
        value = "" if one.nargs == 0 else one.metavar or one.dest.upper()
        words = f"{', '.join(one.option_strings)} {value}".strip()
        rows.append(f"| `{words}` | {text.replace(' | ', ', ')} |")
    return "\n".join(rows)


def options() -> Iterator[str]:
    yield (
        f"# Options\n\n{_MADE} Every command also takes `--traceback`. The exit status is 0 when "
        "done, 1 if tracing or verification fails, and 2 for bad input."
    )
    shared: list[argparse.Action] = []
    for name, summary in COMMANDS.items():
        parser = parser_for(name)
        groups = [group for group in parser._action_groups if group.title == "model"]
        model = groups[0]._group_actions if groups else []
        shared = shared or model
        yield (
            f"## {name}\n\n{summary[0].upper()}{summary[1:]}."
            + " Also takes the [model options](#model-options)." * bool(model)
        )
        if name != "export":
            yield option_rows(
                [
                    one
                    for one in parser._actions
                    if one not in model and one.dest not in ("help", "traceback")
                ]
            )
    yield f"## Model options\n\n{option_rows(shared)}"


def pages() -> dict[Path, str]:
    parts = {"api.md": api(), "options.md": options()}
    return {ROOT / "docs" / name: "\n\n".join(texts) + "\n" for name, texts in parts.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text, "utf-8")
