"""Evaluates the list arithmetic that YAML configs hand to `eval`, without running code."""

import ast
import operator
from collections.abc import Callable, Iterator
from typing import Any

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (int, float, list, tuple, min, max)
}
_LARGEST_EXPONENT = 64
_MOST_STEPS = 100_000  # a short text with ranges in it could otherwise run for hours


def evaluate(text: str) -> Any:
    """Numbers, arithmetic, lists, ranges and comprehensions. Anything else is a ValueError."""
    try:
        return _value(ast.parse(text.strip(), mode="eval").body, {}, iter(range(_MOST_STEPS)))
    except (SyntaxError, ArithmeticError, TypeError) as error:
        raise ValueError(str(error)) from error


def _value(node: ast.expr, names: dict[str, Any], steps: Iterator[int]) -> Any:
    def value(inner: ast.expr) -> Any:
        return _value(inner, names, steps)

    def counted(item: Any) -> Any:
        if next(steps, None) is None:
            raise ValueError("it takes too many steps for plain arithmetic")
        return item

    match counted(node):
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.List(elts=items):
            return [value(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(value(item) for item in items)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -value(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            a, b = value(left), value(right)
            numbers = isinstance(a, int | float) and isinstance(b, int | float)
            if numbers and not (
                isinstance(op, ast.Pow) and max(abs(a), abs(b)) > _LARGEST_EXPONENT
            ):
                return _OPERATORS[type(op)](a, b)
        case ast.Call(func=ast.Name(id="range"), args=args, keywords=[]):
            return [counted(number) for number in range(*map(value, args))]
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(value, args))
        case ast.ListComp(
            elt=item, generators=[ast.comprehension(target=ast.Name(id=name), iter=over, ifs=[])]
        ):
            return [_value(item, {**names, name: each}, steps) for each in value(over)]
    raise ValueError(f"`{ast.unparse(node)}` is not plain arithmetic")
