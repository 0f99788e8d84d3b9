"""Recompiles a module's functions so that their branches can take a test that has no value yet.

    if test:            if (outcome := site.test(test)) is True: A
        A               elif outcome is False: B
    else:               else: (the variables that they assign) = site.fork(outcome)
        B

    for x in items:     for x in site.items(items): A       (none, if their number has no value)
        A               else: if site.waits(): (the variables that A assigns) = site.run()

With plain values the new code does just what the old did, so other threads may run it too.
"""

import ast
import copy
import functools
import sys
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from types import CodeType, FunctionType
from typing import Any

from d2trace.capture.own_code import hooks
from d2trace.capture.own_code.branches.blocks import FUNCTIONS, Blocks, blocks_of, own_nodes
from d2trace.capture.own_code.branches.plan import Statement
from d2trace.capture.own_code.branches.site import Site
from d2trace.capture.own_code.branches.splitting import SplitSite
from d2trace.capture.own_code.edits import Number, with_numbers
from d2trace.capture.own_code.flags import FlagSite, may_be_flag
from d2trace.capture.own_code.loops.site import LoopSite
from d2trace.capture.own_code.recompiling import Compiler, changed_codes, recompiled
from d2trace.capture.own_code.watch import short_path, span_of

_OUTCOME, _A, _B = "_d2trace_outcome", "_d2trace_a", "_d2trace_b"
_ITEMS, _LIST = "_d2trace_items", "_d2trace_list"
READS_ITS_FRAME = {"locals", "eval", "exec"}
_TAKE_ALL_ITEMS = ("sum", "min", "max", "list", "tuple")
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Is, ast.IsNot, ast.In, ast.NotIn)


def modules_near(functions: Iterable[FunctionType]) -> set[str]:
    """The modules of `functions`, and those of the same packages that they take functions from."""
    names = {function.__globals__.get("__name__", "") for function in functions}
    packages = {name.partition(".")[0] for name in names}
    for namespace in [vars(sys.modules[name]) for name in names if name in sys.modules]:
        homes = [v.__module__ or "" for v in namespace.values() if type(v) is FunctionType]
        names.update(home for home in homes if home.partition(".")[0] in packages)
    return names


def converted(
    module_names: Collection[str], numbers: frozenset[Number], splits: frozenset[Statement]
) -> AbstractContextManager[None]:
    def codes_for(source: str, file: str, module_name: str) -> dict[CodeType, CodeType]:
        own = frozenset(statement for statement in splits if statement[0] == file)
        return _convert(numbers, own, source, file, module_name)

    namespaces = [vars(sys.modules[name]) for name in module_names if name in sys.modules]
    return recompiled(namespaces, codes_for)


@functools.lru_cache(maxsize=512)
def _convert(
    numbers: frozenset[Number],
    splits: frozenset[Statement],
    source: str,
    file: str,
    module_name: str,
) -> dict[CodeType, CodeType]:
    def change(tree: ast.Module) -> CodeType:
        compiler = Compiler(file)
        with_numbers(tree, short_path(file, module_name), numbers)
        _Converter(compiler, module_name, tree, splits).visit(tree)
        return compiler.compile(tree)

    return changed_codes(source, file, change)


class _Converter(ast.NodeTransformer):
    """Changes statements in place, as `Blocks` refer to them."""

    def __init__(
        self, compiler: Compiler, module_name: str, tree: ast.Module, splits: Collection[Statement]
    ) -> None:
        self.compiler, self.module_name, self.splits = compiler, module_name, set(splits)
        self.guards: set[ast.stmt] = set()
        declared = (node for node in ast.walk(tree) if isinstance(node, ast.Nonlocal))
        self.nonlocals = {name for node in declared for name in node.names}
        self.hooks = compiler.constant(hooks)
        self.class_name: str | None = None
        self.function: Any = None
        self.blocks: dict[ast.stmt, Any] = {}

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        outer, self.class_name = self.class_name, node.name
        for statement in node.body:
            if self.function is None or isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
                self.visit(statement)
        self.class_name = outer
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        if not any(isinstance(n, ast.Name) and n.id in READS_ITS_FRAME for n in ast.walk(node)):
            outer, self.function = self.function, node
            self._add_guards(node)
            self.blocks.update(blocks_of(node, self.class_name, self.nonlocals))
            for statement in node.body:
                self.visit(statement)
            self.function = outer
        return node

    def _add_guards(self, function: ast.FunctionDef) -> None:
        """An early return before each statement to split: its other side is all that follows."""
        if any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in own_nodes(function.body)):
            return
        for position, statement in list(enumerate(function.body))[::-1]:
            if (self.compiler.file, statement.lineno) in self.splits:
                function.body[position:position] = _parsed("if 0: return", statement)
                self.guards.add(function.body[position])

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> Any:
        return node

    def visit(self, node: ast.AST) -> Any:
        if self.function is None and isinstance(node, ast.Lambda):
            self.function = node
            node.body = self.visit(node.body)
            self.function = None
            return node
        if self.function is None and not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            for child in ast.iter_child_nodes(node):
                self.visit(child)
            return node
        return super().visit(node)

    def visit_If(self, node: ast.If) -> Any:
        blocks = self.blocks[node]
        if node in self.guards:
            split = SplitSite(self.compiler, (self.compiler.file, node.lineno), blocks)
            site = self.compiler.constant(split)
            node.test = _call(site, "is_traced", node)
            node.body = _parsed(f"return {site}.run({_naming(blocks.shared)})", node)
            return node
        site = self._site(node.test, node.body, blocks)
        test = self._truth(node.test)
        for statement in (*node.body, *node.orelse):
            self.visit(statement)
        lines = _forking(site, blocks)
        if blocks.to_end is not None:
            whole = [f" {line}" for line in _forking(site, blocks.to_end)]
            lines = [f"if {site}.goes_to_end():", *whole, *lines]
        second: Any = _parsed(f"if {_OUTCOME} is False: pass", node.test)[0]
        second.body = node.orelse or second.body
        second.orelse = _parsed("\n".join(lines), node.test)
        first: Any = _parsed(f"({_OUTCOME} := {site}.test()) is True", node.test)[0]
        first.value.left.value.args = [test]
        node.test, node.orelse = first.value, [second]
        return node

    def visit_For(self, node: ast.For) -> Any:
        one = self.blocks[node]
        site = self.compiler.constant(LoopSite(self.compiler, self.module_name, node, one))
        node.iter = _call(site, "items", node.iter, self.visit(node.iter))
        for part in dict.fromkeys([node.target, *node.body, *one.body, *node.orelse]):
            self.visit(part)
        lines = [f"{_OUTCOME} = {site}.run({_naming(one.blocks.shared)})", *_taking(one.blocks)]
        node.orelse[:0] = _parsed("\n ".join([f"if {site}.waits():", *lines]), node.iter)
        return node

    def visit_ListComp(self, node: Any) -> Any:
        """As a function of the items, and as one that adds the result for each to a list."""
        first = node.generators[0]
        if len(node.generators) > 1 or first.is_async or not _fits_in_lambda(node):
            return self.generic_visit(node)
        site = self.compiler.constant(LoopSite(self.compiler, self.module_name, first))
        items, first.iter = self.visit(first.iter), ast.Name(_ITEMS, ast.Load())
        adding = ast.copy_location(ast.ListComp(**dict(ast.iter_fields(copy.deepcopy(node)))), node)
        tests, adding.generators[0].ifs = adding.generators[0].ifs, []
        adding.elt = _call(_LIST, "append", adding.elt, adding.elt)
        ast.copy_location(adding.elt, node.elt)
        for test in tests[::-1]:
            adding.elt = ast.IfExp(test, adding.elt, ast.Constant(None))
            ast.copy_location(adding.elt, test)  # which is what follows the test before it
        forms = _lambda(self.generic_visit(node), _ITEMS), _lambda(adding, _ITEMS, _LIST)
        self.generic_visit(adding)
        return _call(site, "collect", node, items, *forms)

    def visit_List(self, node: Any) -> Any:
        self.generic_visit(node)
        return self._born(node) if isinstance(getattr(node, "ctx", ast.Load()), ast.Load) else node

    visit_Dict = visit_List

    def _born(self, node: Any) -> Any:
        place = ast.Constant(f"{self.compiler.file}:{span_of(node)}")
        return _call(self.hooks, "born", node, node, place)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        is_fixed = isinstance(node.slice, (ast.Constant, ast.Slice, ast.Tuple))
        self.generic_visit(node)
        if not is_fixed:
            node.slice = _call(self.hooks, "index", node.slice, node.slice)
        if not is_fixed and isinstance(node.ctx, ast.Load):
            node.value = _call(self.hooks, "table", node.value, node.value)
        return node

    def visit_Assert(self, node: ast.Assert) -> Any:
        site = self._site(node.test, [])
        node.test = _call(site, "check", node.test, self._truth(node.test))
        return node

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not _fits_in_lambda(node):
            return self.generic_visit(node)
        site = self._site(node.test, [node.body])
        sides = _lambda(self.visit(node.body)), _lambda(self.visit(node.orelse))
        return _call(site, "choose", node, self._truth(node.test), *sides)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._truth(node, is_test=False)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _call(self.hooks, "as_bool", node, self._truth(node))

    def visit_Compare(self, node: ast.Compare) -> Any:
        terms, first = [node.left, *node.comparators], type(node.ops[0])
        if len(terms) == 2 and first in _COMPARISONS:
            operands = (*map(self.visit, terms), ast.Constant(first.__name__))
            return _call(self.hooks, "compare", node, *operands)
        if len(terms) > 2 and _fits_in_lambda(node):
            return self._chain(node)
        self.generic_visit(node)
        if any(isinstance(op, (ast.Is, ast.IsNot)) for op in node.ops):
            node.left, *node.comparators = map(self._plain, (node.left, *node.comparators))
        return node

    def _chain(self, node: ast.Compare) -> Any:
        """`a < b < c` as `a < b and b < c`, with `b` computed once."""
        call: Any = _parsed(f"(lambda {_A}, {_B}: {_A} < {_B} and {_B} < 0)()", node)[0]
        both = call.value.func.body
        for part in (both, *both.values):
            ast.copy_location(part, node)
        first, rest = both.values
        first.ops, rest.ops, rest.comparators = node.ops[:1], node.ops[1:], node.comparators[1:]
        call.value.func.body = self.visit(both)
        call.value.args = [self.visit(node.left), self.visit(node.comparators[0])]
        return call.value

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if node.attr == "__class__" and isinstance(node.ctx, ast.Load):
            return _call(self.hooks, "class_of", node, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        name = getattr(node.func, "id", None)
        flags = {key: self._flag(value, node) for key, value in may_be_flag(node)}
        takes_all = name in _TAKE_ALL_ITEMS and node.args[:1]
        if takes_all and isinstance(generator := node.args[0], ast.GeneratorExp):
            node.args[0] = ast.Constant(None)
            self.generic_visit(node)
            node.args[0] = self.visit_ListComp(generator)
        else:
            self.generic_visit(node)
        first = [*self.function.args.posonlyargs, *self.function.args.args][:1]
        if name != "super":
            node.func = _call(self.hooks, "callee", node.func, node.func)
        elif not node.args and first and self.class_name:
            # A side runs as a function of its own, where the short form would not work.
            node.args = [ast.Name(name, ast.Load()) for name in ("__class__", first[0].arg)]
        if flags:
            node.func = _call(self.compiler.constant(FlagSite(flags)), "around", node, node.func)
        is_new = name in ("list", "dict") and not (node.args or node.keywords)
        return self._born(node) if is_new else node

    def _flag(self, value: ast.expr, call: ast.Call) -> Site:
        return Site(self.compiler, self.module_name, value, [call], None)

    def visit_Match(self, node: ast.Match) -> Any:
        node.subject = self._plain(self.visit(node.subject))
        for case in node.cases:  # patterns hold no expressions that could be converted
            case.guard = case.guard and self.visit(case.guard)
            for statement in case.body:
                self.visit(statement)
        return node

    def visit_Try(self, node: ast.Try) -> Any:
        # A handler that ends in `raise` leaves the error an error.
        ending = [one for one in node.handlers if not isinstance(one.body[-1], ast.Raise)]
        kinds = copy.deepcopy([one.type or ast.Name("BaseException", ast.Load()) for one in ending])
        self.generic_visit(node)
        if kinds:
            scope = _call(self.hooks, "catching", node, _lambda(ast.Tuple(kinds, ast.Load())))
            node.body = [ast.copy_location(ast.With([ast.withitem(scope)], node.body), node)]
        return node

    def _plain(self, node: Any) -> Any:
        return _call(self.hooks, "plain", node, node)

    def _truth(self, node: Any, is_test: bool = True) -> Any:
        """`and`, `or` and `not` ask for truth values too."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return _call(self.hooks, "negate", node, self._truth(node.operand))
        if not isinstance(node, ast.BoolOp):
            return self.visit(node)
        if not _fits_in_lambda(node):
            return self.generic_visit(node)
        # The parts of a chained comparison all stand at one place, and are no branches to list.
        is_chain = span_of(node.values[0]) == span_of(node)
        sites = [
            self._site(value, [] if is_chain else node.values[position + 1 :])
            for position, value in enumerate(node.values[:-1])
        ]
        *firsts, result = map(self._truth if is_test else self.visit, node.values)
        options = ast.Constant(isinstance(node.op, ast.And)), ast.Constant(is_test)
        for site, value in zip(sites[::-1], firsts[::-1]):
            result = _call(site, "connect", node, value, _lambda(result), *options)
        return result

    def _site(self, test: Any, body: list[Any], blocks: Blocks | None = None) -> str:
        return self.compiler.constant(Site(self.compiler, self.module_name, test, body, blocks))


def _naming(variables: list[str]) -> str:
    return f"lambda: [{', '.join(variables)}]"


def _forking(site: str, blocks: Blocks) -> list[str]:
    fork = f"{site}.fork({_OUTCOME}, {_naming(blocks.shared)})"
    lines = [f"return {fork}['']"] if blocks.returns else [f"{_OUTCOME} = {fork}"]
    return lines + _taking(blocks) + ["continue"] * blocks.continues


def _taking(blocks: Blocks) -> list[str]:
    lines = []
    for name in blocks.results:
        lines += [
            f"{name} = {_OUTCOME}.get({name!r})",
            f"if {name!r} not in {_OUTCOME}: del {name}",
        ]
    return lines


def _parsed(source: str, place: ast.AST) -> list[ast.stmt]:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
        if hasattr(node, "end_lineno"):  # or errors would be reported at the test's last line
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset  # type: ignore[attr-defined]
    return tree.body


def _call(site: str, method: str, place: ast.AST, *args: Any) -> Any:
    statement: Any = _parsed(f"{site}.{method}()", place)[0]
    statement.value.args = list(args)
    return statement.value


def _lambda(body: Any, *names: str) -> Any:
    arguments = ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])
    return ast.copy_location(ast.Lambda(arguments, body), body)


def _fits_in_lambda(node: ast.AST) -> bool:
    kinds = ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await
    return not any(isinstance(inner, kinds) for inner in own_nodes([node]))
