"""Evaluates the list arithmetic that YAML configs hand to `eval`, without running code."""

import ast
import operator
from collections.abc import Callable
from typing import Any

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_LARGEST_EXPONENT = 64


def evaluate(text: str) -> Any:
    """Numbers, arithmetic, lists and list comprehensions. Anything else is a ValueError."""
    try:
        return _value(ast.parse(text.strip(), mode="eval").body, {})
    except (SyntaxError, ArithmeticError, TypeError) as error:
        raise ValueError(str(error)) from error


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.List(elts=items):
            return [_value(item, names) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_value(item, names) for item in items)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand, names)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            a, b = _value(left, names), _value(right, names)
            numbers = isinstance(a, int | float) and isinstance(b, int | float)
            if numbers and not (
                isinstance(op, ast.Pow) and max(abs(a), abs(b)) > _LARGEST_EXPONENT
            ):
                return _OPERATORS[type(op)](a, b)
        case ast.ListComp(
            elt=item, generators=[ast.comprehension(target=ast.Name(id=name), iter=over, ifs=[])]
        ):
            return [_value(item, {**names, name: each}) for each in _value(over, names)]
    raise ValueError(f"`{ast.unparse(node)}` is not plain arithmetic")
