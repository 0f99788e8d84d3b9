"""Changes to a model's code that lead it to a side of a branch which no image reaches."""

import ast
import linecache
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from types import CodeType
from typing import Any

from d2trace.capture.own_code.recompiling import Codes, Compiler, changed_codes, recompiled
from d2trace.capture.own_code.watch import short_path, span_of
from d2trace.manifest import Test
from d2trace.tracing.source import syntax_of

# A file, a line of a function there, an expression in that function, and its new value.
Number = tuple[str, int, str, int]


def with_numbers(tree: ast.Module, file: str, numbers: Collection[Number]) -> None:
    """Puts each number in place of its expression, throughout the function."""
    for _, line, text, value in (number for number in numbers if number[0] == file):
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.lineno <= line <= (node.end_lineno or 0):
                node.body = list(map(_Replacer(text, value).visit, node.body))


class _Replacer(ast.NodeTransformer):
    def __init__(self, text: str, value: int) -> None:
        self.text, self.value = text, value

    def visit(self, node: ast.AST) -> Any:
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if isinstance(node, ast.expr) and is_read and ast.unparse(node) == self.text:
            return ast.copy_location(ast.Constant(self.value), node)
        return self.generic_visit(node)


def limits_in(test: Test) -> list[str]:
    """The names and whole numbers that a test compares, such as the 300 of `len(x) > 300`."""
    texts = []
    for file in [name for name in linecache.cache if PurePath(name).as_posix().endswith(test[0])]:
        nodes = list(ast.walk(syntax_of(file)))
        whole = [n for n in nodes if isinstance(n, ast.expr) and tuple(span_of(n)) == test[1:]]
        for node in (n for one in whole[:1] for n in ast.walk(one) if isinstance(n, ast.Compare)):
            for term in (*node.comparators, node.left):
                is_count = isinstance(term, ast.Constant) and type(term.value) is int and term.value
                if is_count or isinstance(term, (ast.Name, ast.Attribute, ast.Subscript)):
                    texts.append(ast.unparse(term))
    return list(dict.fromkeys(texts))


class Switches:
    """Gives each test in `truths` that value, and notes in `reached` that it did."""

    def __init__(self) -> None:
        self.truths: Mapping[Test, bool] = {}
        self.reached: set[Test] = set()

    def value(self, test: Test, own: Any) -> Any:
        if test not in self.truths:
            return own
        self.reached.add(test)
        return self.truths[test]

    def items(self, test: Test, own: Any) -> Any:
        """A loop goes through its items twice, or not at all."""
        return own if test not in self.truths else [*own] * 2 * self.truths[test]

    @contextmanager
    def installed(self, tests: Collection[Test], numbers: Collection[Number]) -> Iterator[None]:
        def codes_for(source: str, file: str, module_name: str) -> Codes:
            def change(tree: ast.Module) -> CodeType:
                compiler, name = Compiler(file), short_path(file, module_name)
                with_numbers(tree, name, numbers)
                _Wirer(compiler.constant(self), name, tests).visit(tree)
                return compiler.compile(tree)

            return changed_codes(source, file, change)

        with recompiled(_spaces({one[0] for one in (*tests, *numbers)}), codes_for):
            yield


class _Wirer(ast.NodeTransformer):
    def __init__(self, switches: str, file: str, tests: Collection[Test]) -> None:
        self.switches, self.file, self.tests = switches, file, tests

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        if isinstance(node, (ast.If, ast.IfExp)):
            node.test = self._wired(node.test)
        elif isinstance(node, ast.BoolOp):
            node.values[:-1] = map(self._wired, node.values[:-1])
        elif isinstance(node, ast.For):
            node.iter = self._wired(node.iter, "items")
        elif isinstance(node, ast.comprehension):
            node.iter, node.ifs = self._wired(node.iter, "items"), [*map(self._wired, node.ifs)]
        elif isinstance(node, ast.Call):
            node.args = [*map(self._wired, node.args)]
        elif isinstance(node, ast.keyword):
            node.value = self._wired(node.value)
        return node

    def _wired(self, node: ast.expr, switch: str = "value") -> ast.expr:
        if (test := (self.file, *span_of(node))) not in self.tests:
            return node
        call: Any = ast.parse(f"{self.switches}.{switch}({test!r})", mode="eval").body
        for part in ast.walk(call):
            ast.copy_location(part, node)
        call.args.append(node)
        return call


def _spaces(files: Collection[str]) -> list[dict[str, Any]]:
    spaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    endings = tuple(file.rpartition("/")[2] for file in files)
    return [
        space
        for space in spaces
        if space.get("__name__") == "__main__"  # a notebook's cells are files of their own
        or str(space.get("__file__")).endswith(endings)
        and short_path(space["__file__"], space["__name__"]) in files
    ]
