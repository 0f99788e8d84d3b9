"""Reads the user's source: whether state decides something or is only logged, and who catches."""

import ast
import dis
import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType

from d2trace.capture.own_code.branches.convert import READS_ITS_FRAME
from d2trace.capture.own_code.branches.heap import names_in
from d2trace.tracing.source import syntax_of

Place = tuple[str, int]
_LOGGING = re.compile(r"print|(^|[._])(log|logg\w+|warn\w*|write|writer|storage)([._(]|$)")
_CHECKING = re.compile(r"assert|_check")
_UPDATES = ("append", "appendleft", "extend", "add", "add_", "copy_", "update", "pop", "clear")


def deciding_use(name: str, state: set[str], functions: Iterable[CodeType]) -> Place | None:
    """The first line where the value of `name` may reach the results.

    It does not where it only goes into a log, or into `name` or other `state` again.
    """
    for code in functions:
        if name not in (*names_in(code), *code.co_freevars, *code.co_consts):
            continue
        definition = _definition(code)
        if definition is None:
            line = _read_without_source(code, name)
        else:
            body = definition.body
            if not isinstance(body, list):
                body = [ast.copy_location(ast.Return(body), body)]
            line = next(_deciding_lines(body, {name}, {name, *state}), None)
        if line is not None:
            return code.co_filename, line
    return None


def text_matters(stack: Iterable[Place]) -> bool:
    """A value became text, with these lines on the stack, innermost first. Says whether that text
    may reach the results, and not only a log or an error's message."""
    for file, line in stack:
        try:
            tree = syntax_of(file)
        except SyntaxError:
            return True
        around = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
        ]
        functions = [node for node in around if isinstance(node, ast.FunctionDef)]
        if not functions:
            return True
        if isinstance(step := around[-1], ast.Return):  # then it is up to the caller
            continue
        tainted: set[str] = set()
        if not _is_message(step) and not _is_without_side_effects(step, tainted, set()):
            return True
        return any(_deciding_lines(functions[-1].body, tainted, set(), _is_message))
    return True


def _is_message(step: ast.stmt) -> bool:
    called = getattr(step.value, "func", None) if isinstance(step, ast.Expr) else None
    is_check = called is not None and bool(_CHECKING.search(ast.unparse(called)))
    return is_check or isinstance(step, (ast.Raise, ast.Assert))


def first_mention(name: str, functions: Iterable[CodeType]) -> Place | None:
    codes = (code for code in functions if name in (*code.co_names, *code.co_freevars))
    return next(((code.co_filename, code.co_firstlineno) for code in codes), None)


def hides_a_handler(code: CodeType) -> bool:
    """Whether a function can end an exception, and cannot be recompiled to say when it does."""
    if _definition(code) is not None and not READS_ITS_FRAME.intersection(code.co_names):
        return False
    steps = (step.opname for step in dis.get_instructions(code))
    return "suppress" in code.co_names or "POP_EXCEPT" in steps


def _definition(code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
    try:
        tree = syntax_of(code.co_filename)
    except SyntaxError:
        return None
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            first = [*getattr(node, "decorator_list", ()), node][0].lineno
            if (first, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
                return node
    return None


def _deciding_lines(
    steps: list[ast.stmt],
    tainted: set[str],
    state: set[str],
    is_excused: Callable[[ast.stmt], bool] = lambda _step: False,
) -> Iterator[int]:
    """`tainted` grows by the local variables that take a value from it."""
    for step in steps:
        inner = [child for child in _children(step) if isinstance(child, ast.stmt)]
        own = [child for child in _children(step) if not isinstance(child, ast.stmt)]
        reads = any(_reads(part, tainted) for part in own) and not is_excused(step)
        if reads and not _is_without_side_effects(step, tainted, state):
            yield step.lineno
        yield from _deciding_lines(inner, tainted, state, is_excused)


def _children(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.ExceptHandler, ast.match_case)):
            yield from _children(child)
        else:
            yield child


def _reads(node: ast.AST, names: set[str]) -> bool:
    return any(
        _name(part) in names and isinstance(part.ctx, ast.Load)
        for part in ast.walk(node)
        if isinstance(part, (ast.Name, ast.Attribute))
    ) or any(_asks_for(part, names) for part in ast.walk(node))


def _asks_for(node: ast.AST, names: set[str]) -> bool:
    """As `getattr(self, "name")` and `vars(self).get("name")` do."""
    if isinstance(node, ast.Call) and _name(node.func) in ("getattr", "hasattr", "get"):
        texts = node.args[:2]
    else:
        is_lookup = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)
        texts = [node.slice] if isinstance(node, ast.Subscript) and is_lookup else []
    return any(isinstance(text, ast.Constant) and text.value in names for text in texts)


def _name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _is_without_side_effects(step: ast.stmt, tainted: set[str], state: set[str]) -> bool:
    match step:
        case ast.If(body=body, orelse=otherwise):
            return all(_is_without_side_effects(one, tainted, state) for one in (*body, *otherwise))
        case ast.Assign(targets=targets):
            return all(_absorbs(target, tainted, state) for target in targets)
        case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
            return _absorbs(target, tainted, state)
        case ast.Expr(value=ast.Call(func=called)):
            updates = isinstance(called, ast.Attribute) and called.attr in _UPDATES
            return bool(updates and _reads(called, state) or _LOGGING.search(ast.unparse(called)))
    return isinstance(step, ast.Pass)


def _absorbs(target: ast.expr, tainted: set[str], state: set[str]) -> bool:
    """Whether a value that is stored there can still be followed."""
    if isinstance(target, ast.Name):
        tainted.add(target.id)
        return True
    return any(_name(part) in state for part in ast.walk(target))


def _read_without_source(code: CodeType, name: str) -> int | None:
    """For code that was typed in: a line on which `name` is read and not updated."""
    lines: dict[int, list[dis.Instruction]] = {}
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for step in dis.get_instructions(code):
        line = starts.get(step.offset) or line
        lines.setdefault(line, []).append(step)
    for line, steps in lines.items():
        uses = {step.opname.partition("_")[0] for step in steps if step.argval == name}
        names = [step.argval for step in steps if "LOAD" in step.opname]
        if uses == {"LOAD"} and not any(n in _UPDATES or _LOGGING.search(str(n)) for n in names):
            return line
    return None
