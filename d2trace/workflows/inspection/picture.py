"""The layer graph as a Graphviz picture."""

import shutil
import subprocess
import sys
from pathlib import Path

from d2trace.errors import D2TraceError, InputError
from d2trace.publish import check_replaceable, note_written
from d2trace.workflows.inspection.layer_graph import LayerGraph, Step, shapes_text

_FORMATS = (".svg", ".png", ".pdf", ".dot")
_FILLS = ("#dbeafe", "#fde9c8", "#d9f2dd", "#ecdff7", "#fbdcdc")
_OPERATORS_SHOWN = 4
# Shown ahead of the indexing and casts around them, as they say what a group is for.
_TELLING = {"nms", "topk", "sort", "softmax", "sigmoid", "exp", "interpolate", "pad", "argmax"}


def check_destination(file: Path) -> None:
    if file.suffix.lower() not in _FORMATS:
        raise InputError(f"cannot draw {file}: its name must end in {', '.join(_FORMATS)}")
    if not file.parent.is_dir():
        raise InputError(f"cannot draw {file}: there is no folder {file.parent}")
    check_replaceable(file)
    if file.suffix.lower() != ".dot" and _dot() is None:
        raise InputError(
            "drawing needs Graphviz's `dot` on the PATH\n"
            f"  Install graphviz, or write the source with --graph {file.with_suffix('.dot')}"
        )


def _dot() -> str | None:
    """This environment's own first: it need not have been activated."""
    return shutil.which("dot", path=str(Path(sys.executable).parent)) or shutil.which("dot")


def draw(graph: LayerGraph, file: Path) -> None:
    check_destination(file)
    content, kind = to_dot(graph).encode(), file.suffix.lower()[1:]
    if kind != "dot":
        done = subprocess.run([str(_dot()), f"-T{kind}"], input=content, capture_output=True)
        if done.returncode:
            raise D2TraceError(f"Graphviz could not draw {file}\n  {done.stderr.decode().strip()}")
        content = done.stdout
    file.write_bytes(content)
    note_written(file)


def to_dot(graph: LayerGraph) -> str:
    ids = {step: f"n{index}" for index, step in enumerate(graph.steps)}
    parts: dict[str, list[Step]] = {}
    for step in graph.steps:
        parts.setdefault(step.path.partition(".")[0], []).append(step)
    lines = [
        "digraph {",
        'graph [fontname="Helvetica-Bold", labeljust=l, ranksep=0.28, nodesep=0.25, newrank=true]',
        'node [fontname=Helvetica, fontsize=11, shape=box, style="rounded,filled", height=0.3]',
        'edge [color="#555555", arrowsize=0.7]',
        *(f"{ids[step]} [{_look(step, '#eeeeee')}]" for step in parts.pop("", [])),
    ]
    for index, (name, steps) in enumerate(parts.items()):
        lines.append(f'subgraph cluster{index} {{ label={_quote(name)}; color="#999999"')
        lines += [f"{ids[step]} [{_look(step, _FILLS[index % len(_FILLS)])}]" for step in steps]
        lines.append("}")
    lines += [f"{ids[source]} -> {ids[step]}" for step in graph.steps for source in step.inputs]
    return "\n".join([*lines, "}", ""])


def _look(step: Step, fill: str) -> str:
    if not step.kind:
        names = sorted(step.operators, key=lambda name: name not in _TELLING)
        more = len(names) - _OPERATORS_SHOWN
        text = [", ".join(names[:_OPERATORS_SHOWN]), f"and {more} more" if more > 0 else ""]
        return f'label={_quote(*text)}, style="rounded,dashed", fontsize=10'
    kind = step.kind + (f", {step.calls} calls" if step.calls > 1 else "")
    name = step.path.partition(".")[2] or step.path
    return f'label={_quote(name, kind, shapes_text(step.shapes))}, fillcolor="{fill}"'


def _quote(*lines: str) -> str:
    """A label in which Graphviz finds no escape, entity or markup."""
    table = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    printable = ["".join(c if c.isprintable() else " " for c in line) for line in lines if line]
    return '"' + "\\n".join(line.translate(table) for line in printable) + '"'
