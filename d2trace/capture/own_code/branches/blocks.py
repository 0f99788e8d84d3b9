"""Which statements make up each side of an `if`, and how to run them as a function."""

import ast
import copy
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from d2trace.capture.own_code.recompiling import Compiler

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SCOPES = (*FUNCTIONS, ast.Lambda, ast.ClassDef)
_LOOPS = (ast.For, ast.While)
_STOPPING = re.compile(r"(\w*db\.)?set_trace|breakpoint|(sys\.)?exit|quit")
ROUND = "_d2round"  # a dict with the item of this round, and whether another may follow


@dataclass(eq=False)
class Blocks:
    """If a side returns or continues, both take in the rest of the function or loop.

    `to_end` is the same `if` with that rest taken in, for sides that cannot be joined at once.
    """

    sides: dict[bool, list[ast.stmt]]
    class_name: str | None
    written: dict[bool, bool]  # whether a side has statements of its own
    shared: list[str]  # variables that other functions see too: the sides use the real ones
    results: list[str] = field(default_factory=list)  # assigned on a side, and read afterwards
    returns: bool = False
    continues: bool = False
    raises: bool | None = None  # the side that does nothing else
    raised: ast.expr | None = None  # the class that it raises
    problem: str | None = None  # why the sides cannot be run one after the other
    to_end: "Blocks | None" = None
    key: Any = None  # in the plan
    outer: "Blocks | None" = None  # the `if` around this one, within the same function or loop


@dataclass(eq=False)
class Round:
    """The body of a `for`, to run once. `blocks.results` are all the variables that it assigns."""

    blocks: Blocks
    body: list[ast.stmt]  # the loop's own, or a copy in which `break` ends only the round
    counters: set[str]  # those that it changes with `+=` and the like
    read_later: set[str]


def own_nodes(nodes: Iterable[ast.AST], stop: tuple[type, ...] = _SCOPES) -> Iterator[Any]:
    """`ast.walk` that does not enter nested functions."""
    for node in nodes:
        yield node
        if not isinstance(node, stop):
            yield from own_nodes(ast.iter_child_nodes(node), stop)


def blocks_of(
    function: ast.FunctionDef, class_name: str | None, nonlocals: set[str]
) -> dict[ast.stmt, Any]:
    """The `Blocks` of each `if`, and the `Round` of each `for`.

    `nonlocals` are the names that some function of the module declares so.
    """
    found: dict[ast.stmt, Any] = {}
    for node in [function, *own_nodes(function.body)]:
        for name in ("body", "orelse", "finalbody"):
            is_own = node is function or not isinstance(node, _SCOPES)
            if is_own and isinstance(block := getattr(node, name, None), list):
                block[:] = map(_as_statement, block)
    facts = _Function(function, nonlocals)

    def visit(block: list[ast.stmt], after: Any, loop: Any, outer: Blocks | None = None) -> None:
        """`after` follows `block` in its loop or function; None if a `with` or `try` ends first."""
        for position, node in enumerate(block):
            rest = None if after is None else [*block[position + 1 :], *after]
            if isinstance(node, ast.If):
                blocks = found[node] = facts.blocks(node, rest, loop, class_name)
                blocks.outer = outer
                if rest is not None and not (blocks.returns or blocks.continues):
                    whole = facts.blocks(node, rest, loop, class_name, to_end=True)
                    is_free = outer is None or outer.to_end or outer.returns or outer.continues
                    blocks.to_end = whole if is_free and not whole.problem else None
                visit(node.body, rest, loop, blocks)
                visit(node.orelse, rest, loop, blocks)
            elif isinstance(node, _LOOPS):
                visit(node.body, [], loop or node)
                visit(node.orelse, None, loop)
                if isinstance(node, ast.For):
                    found[node] = facts.round(node, loop, class_name)
                    if found[node].body is not node.body:
                        visit(found[node].body, [], loop or node)
            elif isinstance(node, ast.With):
                visit(node.body, None if rest else rest, loop, outer)
            elif not isinstance(node, _SCOPES):
                for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                    for name in ("body", "orelse", "finalbody"):
                        visit(getattr(part, name, []), None, loop)

    visit(function.body, [], None)
    return found


def _as_statement(node: ast.stmt) -> Any:
    """`x = a if test else b` as an `if`, whose sides can take in what follows."""
    if not isinstance(node, (ast.Assign, ast.Return)) or not isinstance(node.value, ast.IfExp):
        return node
    sides = []
    for value in (node.value.body, node.value.orelse):
        side = ast.copy_location(copy.deepcopy(node), value)
        side.value = value
        sides.append([_as_statement(side)])
    return ast.copy_location(ast.If(node.value.test, *sides), node)


class _Function:
    def __init__(self, function: ast.FunctionDef, nonlocals: set[str]) -> None:
        nodes = list(own_nodes(function.body))
        self.reads: list[Any] = [
            n for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is not ast.Store
        ]
        self.reads += [n.target for n in nodes if isinstance(n, ast.AugAssign)]
        self.closures = [n for n in nodes if isinstance(n, _SCOPES)]
        self.shared = {
            name for n in nodes if isinstance(n, (ast.Global, ast.Nonlocal)) for name in n.names
        }
        for closure in self.closures:
            later = [n for n in nodes if isinstance(n, ast.stmt) and n.lineno > closure.lineno]
            self.shared |= _free_names([closure]) & _assigned(later)
        self.shared |= nonlocals & {n.id for n in nodes if isinstance(n, ast.Name)}
        self.locals = _assigned(function.body) - self.shared

    def blocks(
        self, node: ast.If, rest: Any, loop: Any, class_name: str | None, to_end: bool = False
    ) -> Blocks:
        sides = {True: list(node.body), False: list(node.orelse)}
        written = {key: bool(side) for key, side in sides.items()}
        blocks = Blocks(sides, class_name, written, sorted(self.shared))
        for outcome, side in blocks.sides.items():
            if any(map(_stops, side)) and not _jumps(side):
                blocks.raises, error = outcome, getattr(side[-1], "exc", None)
                blocks.raised = copy.deepcopy(getattr(error, "func", error))
        statements = [*node.body, *node.orelse]
        if to_end or _jumps(statements):
            statements += rest or []
            blocks.sides = {key: [*side, *(rest or [])] for key, side in blocks.sides.items()}
            if rest is None:
                blocks.problem = "it jumps out of a `try` or `with`"
            elif loop and _jumps(statements) - {ast.Continue}:
                blocks.problem = "it decides when a loop ends"
            else:
                blocks.returns, blocks.continues = not loop, bool(loop)
        assigned = _assigned(statements) - self.shared
        if any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in own_nodes(statements)):
            blocks.problem = "it decides what a generator yields"
        if not blocks.returns and not blocks.problem:
            since = loop.lineno if loop else (node.end_lineno or node.lineno) + 1
            read = {getattr(name, "id", "") for name in self.reads if name.lineno >= since}
            if to_end:  # a variable is let go if the sides have left its list unlike
                names = (n.id for n in own_nodes(statements) if isinstance(n, ast.Name))
                assigned |= self.locals.intersection(names) - _free_names(self.closures)
            blocks.results = sorted(assigned & (read | _free_names(self.closures)))
        return blocks

    def round(self, node: ast.For, outer: Any, class_name: str | None) -> Round:
        jumps, inside = _jumps(node.body), list(own_nodes(node.body))
        body = _without_breaks(copy.deepcopy(node.body)) if ast.Break in jumps else node.body
        taking: Any = _placed(f"_ = {ROUND}.pop('item')", node.target)[0]
        taking.targets = [node.target]
        blocks = Blocks({True: [taking, *body]}, class_name, {}, sorted(self.shared))
        blocks.results = sorted(_assigned([taking, *node.body]) - self.shared)
        if ast.Return in jumps or any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in inside):
            blocks.problem = "it has a `return` or a `yield`"
        elif ast.Break in jumps and node.orelse:
            blocks.problem = "it has both `break` and `else`"
        since = outer.lineno if outer else (node.body[-1].end_lineno or node.lineno) + 1
        read = {getattr(name, "id", "") for name in self.reads if name.lineno >= since}
        counters = {getattr(n.target, "id", "") for n in inside if isinstance(n, ast.AugAssign)}
        return Round(blocks, body, counters, read | _free_names(self.closures))


def _without_breaks(body: list[ast.stmt]) -> list[ast.stmt]:
    class Replacer(ast.NodeTransformer):
        def visit_Break(self, node: ast.Break) -> Any:
            return _placed(f"{ROUND}['goes_on'] = False; continue", node)

        def visit_For(self, node: Any) -> Any:  # only its `else` belongs to the loop around it
            node.orelse = _without_breaks(node.orelse)
            return node

        visit_While = visit_For

    return Replacer().visit(ast.Module(body, [])).body


def _placed(source: str, place: ast.AST) -> list[ast.stmt]:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return tree.body


def _stops(statement: ast.stmt) -> bool:
    """Whether a program that nobody watches gets no further."""
    if isinstance(statement, ast.Assert):
        return isinstance(statement.test, ast.Constant) and not statement.test.value
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return bool(_STOPPING.fullmatch(ast.unparse(statement.value.func)))
    return isinstance(statement, ast.Raise)


def _jumps(statements: list[ast.stmt]) -> set[type]:
    outside_loops = {type(node) for node in own_nodes(statements, (*_SCOPES, *_LOOPS))}
    anywhere = {type(node) for node in own_nodes(statements)}
    return (outside_loops & {ast.Break, ast.Continue}) | (anywhere & {ast.Return})


def _assigned(statements: list[ast.stmt]) -> set[str]:
    names = set()
    for node in own_nodes(statements, (*_SCOPES, ast.comprehension)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
    return names


def _free_names(closures: list[Any]) -> set[str]:
    free = set()
    for closure in closures:
        nodes = list(ast.walk(closure))
        own = {node.arg for node in nodes if isinstance(node, ast.arg)}
        own |= _assigned(closure.body) if isinstance(closure.body, list) else set()
        free |= {node.id for node in nodes if isinstance(node, ast.Name)} - own
    return free


def run_side(
    compiler: Compiler,
    blocks: Blocks,
    outcome: bool,
    frame: FrameType,
    cells: dict[str, CellType],
    variables: dict[str, Any] | None = None,
) -> Any:
    """Run one side with `variables`, by default those of `frame`.

    Returns its results by name, "" for `return`.
    """
    code, variables = frame.f_code, frame.f_locals if variables is None else variables
    given = {n: v for n, v in variables.items() if not n.startswith("_d2trace_") and n not in cells}
    arguments = [name for name in code.co_varnames[: code.co_argcount] if name in given]
    others = "".join(f"{name}, " for name in given if name not in arguments)
    unbound = [n for n in (*code.co_varnames, *code.co_cellvars) if n not in (*given, *cells)]
    declared = [f"{'nonlocal' if name in cells else 'global'} {name}; " for name in blocks.shared]
    tree: Any = ast.parse(
        f"def _({', '.join(cells)}):\n"
        f" class ___{blocks.class_name or ''}:\n"  # private names are spelt as in the class
        f"  def side({', '.join([*arguments, '*', others + '_d2trace_locals'])}):\n"
        f"   {''.join(declared)}pass\n"
        f"   if False: {' = '.join([*filter(str.isidentifier, unbound), '_d2trace_no'])} = 0\n"
        "   for _d2trace_once in (0,): pass\n"
        f"   return {'None' if blocks.returns else '_d2trace_locals()'}"
    )
    loop = tree.body[0].body[0].body[0].body[-2]
    loop.body = blocks.sides[outcome] or loop.body
    side = _inner(_inner(_inner(compiler.compile(tree))))
    names = {key: getattr(code, key) for key in ("co_name", "co_qualname") if hasattr(code, key)}
    closure = tuple(cells[name] for name in side.co_freevars)
    function = FunctionType(side.replace(**names), frame.f_globals, closure=closure)
    left = function(**given, _d2trace_locals=locals)
    if blocks.returns:
        return {"": left}
    return {name: left[name] for name in blocks.results if name in left}


def _inner(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))
