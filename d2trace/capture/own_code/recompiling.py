"""Gives a module's functions the code of a changed source, for a while."""

import ast
import gc
import linecache
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

Codes = dict[CodeType, CodeType]


class Compiler:
    """Compiles trees in which string constants stand for objects, so that no global is needed."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.objects: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        """Source text for `value`."""
        key = f"<d2trace {len(self.objects)}>"
        self.objects[key] = value
        return repr(key)

    def compile(self, tree: ast.Module) -> CodeType:
        ast.fix_missing_locations(tree)
        with warnings.catch_warnings():  # they would be about our changes, or have been given
            warnings.simplefilter("ignore", SyntaxWarning)
            return self._filled(compile(tree, self.file, "exec", dont_inherit=True))

    def _filled(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return value.replace(co_consts=tuple(map(self._filled, value.co_consts)))
        return self.objects.get(value, value) if isinstance(value, str) else value


def functions_of(*namespaces: dict[str, Any]) -> list[FunctionType]:
    """Decorators keep functions where no name leads, but each refers to its module's globals."""
    found = gc.get_referrers(*namespaces) if namespaces else []
    # So does the module itself, unless `gc.freeze` has hidden it, as in a forked worker.
    modules = set(map(id, found)).intersection(map(id, list(sys.modules.values())))
    if len(modules) < len(set(map(id, namespaces))):
        gc.collect()  # now, so that no collection meets the frozen objects
        gc.unfreeze()
        found = gc.get_referrers(*namespaces)
        gc.freeze()
    return [one for one in found if type(one) is FunctionType]


@contextmanager
def recompiled(
    namespaces: Sequence[dict[str, Any]], codes_for: Callable[[str, str, str], Codes]
) -> Iterator[None]:
    """`codes_for(source, file, module_name)` gives the new code for each old one."""
    before = {function: function.__code__ for function in functions_of(*namespaces)}
    by_file: dict[str, Codes] = {}
    try:
        for function, code in before.items():
            if (file := code.co_filename) not in by_file:
                source = "".join(linecache.getlines(file, function.__globals__))
                by_file[file] = codes_for(source, file, function.__globals__.get("__name__", ""))
            function.__code__ = by_file[file].get(code, code)
        yield
    finally:
        for function, code in before.items():
            function.__code__ = code


def changed_codes(source: str, file: str, change: Callable[[ast.Module], CodeType]) -> Codes:
    """By the code that `source` gives: a function whose file has since changed matches none."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    before = _functions(compile(tree, file, "exec", dont_inherit=True))
    after = _functions(change(tree))
    return {
        code: after[key]
        for key, code in before.items()
        if key in after and code.co_freevars == after[key].co_freevars
    }


def _functions(code: CodeType) -> dict[tuple[str, int], CodeType]:
    """By name and line. Lambdas that share a line, or stand in another, cannot be told apart."""
    is_lambda = code.co_name == "<lambda>"
    found = {} if code.co_name[0] == "<" and not is_lambda else {_key(code): code}
    inner = [one for one in code.co_consts if isinstance(one, CodeType) and not is_lambda]
    keys = list(map(_key, inner))
    for one in inner:
        if keys.count(_key(one)) == 1:
            found.update(_functions(one))
    return found


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno
