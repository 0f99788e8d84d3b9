"""Recompiles a module's functions so that their branches can take a test that has no value yet.

    if test:            if (outcome := site.test(test)) is True: A
        A               elif outcome is False: B
    else:               else: (the variables that they assign) = site.fork(outcome)
        B

With plain values the new code does just what the old did, so other threads may run it too.
"""

import ast
import functools
import gc
import linecache
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

from d2trace.torch_export.branches.blocks import FUNCTIONS, Blocks, Compiler, blocks_of, own_nodes
from d2trace.torch_export.branches.site import Site
from d2trace.torch_export.numbers import CALLS

_OUTCOME = "_d2trace_outcome"
_READS_ITS_FRAME = {"locals", "eval", "exec"}


def modules_near(functions: Iterable[FunctionType]) -> set[str]:
    """The modules of `functions`, and those of the same packages that they take functions from."""
    names = {function.__globals__.get("__name__", "") for function in functions}
    packages = {name.partition(".")[0] for name in names}
    for namespace in [vars(sys.modules[name]) for name in names if name in sys.modules]:
        homes = [v.__module__ or "" for v in namespace.values() if type(v) is FunctionType]
        names.update(home for home in homes if home.partition(".")[0] in packages)
    return names


@contextmanager
def converted(module_names: Collection[str]) -> Iterator[None]:
    namespaces = [vars(sys.modules[name]) for name in module_names if name in sys.modules]
    # Decorators keep functions where no name leads, but each refers to its module's globals.
    found = gc.get_referrers(*namespaces) if namespaces else []
    before = {f: f.__code__ for f in found if type(f) is FunctionType}
    try:
        for function, code in before.items():
            source = "".join(linecache.getlines(code.co_filename, function.__globals__))
            codes = _convert(source, code.co_filename, function.__globals__.get("__name__", ""))
            function.__code__ = codes.get(code, code)
        yield
    finally:
        for function, code in before.items():
            function.__code__ = code


@functools.lru_cache(maxsize=512)
def _convert(source: str, file: str, module_name: str) -> dict[CodeType, CodeType]:
    """By the code that `source` gives: a function whose file has since changed matches none."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    before = _functions(compile(tree, file, "exec", dont_inherit=True))
    compiler = Compiler(file)
    _Converter(compiler, module_name).visit(tree)
    after = _functions(compiler.compile(tree))
    return {
        code: after[key]
        for key, code in before.items()
        if key in after and code.co_freevars == after[key].co_freevars
    }


def _functions(code: CodeType) -> dict[tuple[str, int], CodeType]:
    found = {} if code.co_name.startswith("<") else {(code.co_name, code.co_firstlineno): code}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found.update(_functions(constant))
    return found


class _Converter(ast.NodeTransformer):
    """Changes statements in place, as `Blocks` refer to them."""

    def __init__(self, compiler: Compiler, module_name: str) -> None:
        self.compiler, self.module_name = compiler, module_name
        self.class_name: str | None = None
        self.function: Any = None
        self.blocks: dict[ast.If, Blocks] = {}

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        outer, self.class_name = self.class_name, node.name
        for statement in node.body:
            if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
                self.visit(statement)
        self.class_name = outer
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        if not any(isinstance(n, ast.Name) and n.id in _READS_ITS_FRAME for n in ast.walk(node)):
            outer, self.function = self.function, node
            self.blocks.update(blocks_of(node, self.class_name))
            for statement in node.body:
                self.visit(statement)
            self.function = outer
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> Any:
        return node

    def visit(self, node: ast.AST) -> Any:
        if self.function is None and not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            for child in ast.iter_child_nodes(node):
                if not isinstance(child, ast.expr):
                    self.visit(child)
            return node
        return super().visit(node)

    def visit_If(self, node: ast.If) -> Any:
        blocks = self.blocks[node]
        site = self._site(node.test, node.body, blocks)
        test = self._truth(node.test, site)
        for statement in (*node.body, *node.orelse):
            self.visit(statement)
        fork = f"{site}.fork({_OUTCOME})"
        lines = [f"return {fork}['']"] if blocks.returns else [f"{_OUTCOME} = {fork}"]
        for name in blocks.results:
            lines += [
                f"{name} = {_OUTCOME}.get({name!r})",
                f"if {name!r} not in {_OUTCOME}: del {name}",
            ]
        lines += ["continue"] if blocks.continues else []
        second: Any = _parsed(f"if {_OUTCOME} is False: pass", node.test)[0]
        second.body, second.orelse = (
            node.orelse or second.body,
            _parsed("\n".join(lines), node.test),
        )
        first: Any = _parsed(f"({_OUTCOME} := {site}.test()) is True", node.test)[0]
        first.value.left.value.args = [test]
        node.test, node.orelse = first.value, [second]
        return node

    def visit_Assert(self, node: ast.Assert) -> Any:
        site = self._site(node.test, [])
        node.test = _call(site, "check", node.test, self._truth(node.test, site))
        return node

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not _fits_in_lambda(node):
            return self.generic_visit(node)
        site = self._site(node.test, [node.body])
        sides = _lambda(self.visit(node.body)), _lambda(self.visit(node.orelse))
        return _call(site, "choose", node, self._truth(node.test, site), *sides)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._truth(node, self._site(node, []), is_test=False)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        is_not = isinstance(node.op, ast.Not)
        return self._truth(node, self._site(node, [])) if is_not else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        name = getattr(node.func, "id", getattr(node.func, "attr", None))
        first = [*self.function.args.posonlyargs, *self.function.args.args][:1]
        if name == "super" and not node.args and first and self.class_name:
            # A side runs as a function of its own, where the short form would not work.
            node.args = [ast.Name(name, ast.Load()) for name in ("__class__", first[0].arg)]
        elif name in CALLS and node.args and not node.keywords:
            return _call(self._site(node, []), "call", node, node.func, *node.args)
        return node

    def _truth(self, node: Any, site: str, is_test: bool = True) -> Any:
        """`and`, `or`, `not` and `a < b < c` ask for truth values too."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return _call(site, "negate", node, self._truth(node.operand, site))
        if isinstance(node, ast.Compare) and len(node.ops) > 1:
            terms = [node.left, *node.comparators]
            if all(isinstance(t, (ast.Name, ast.Attribute, ast.Constant)) for t in terms[1:-1]):
                pairs = zip(terms, node.ops, terms[1:])
                parts: Any = [
                    ast.copy_location(ast.Compare(a, [o], [b]), node) for a, o, b in pairs
                ]
                node = ast.copy_location(ast.BoolOp(ast.And(), parts), node)
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Eq, ast.NotEq)):
            is_equal = ast.Constant(isinstance(node.ops[0], ast.Eq))
            terms = [self.visit(term) for term in (node.left, *node.comparators)]
            return _call(site, "compare", node, *terms, is_equal)
        if not isinstance(node, ast.BoolOp):
            return self.visit(node)
        if not _fits_in_lambda(node):
            return self.generic_visit(node)
        *firsts, result = (self._truth(v, site) if is_test else self.visit(v) for v in node.values)
        options = ast.Constant(isinstance(node.op, ast.And)), ast.Constant(is_test)
        for value in firsts[::-1]:
            result = _call(site, "connect", node, value, _lambda(result), *options)
        return result

    def _site(self, test: Any, body: list[Any], blocks: Blocks | None = None) -> str:
        return self.compiler.constant(Site(self.compiler, self.module_name, test, body, blocks))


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


def _lambda(body: Any) -> Any:
    return ast.copy_location(ast.Lambda(ast.arguments([], [], None, [], [], None, []), body), body)


def _fits_in_lambda(node: ast.AST) -> bool:
    kinds = ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await
    return not any(isinstance(inner, kinds) for inner in own_nodes([node]))
