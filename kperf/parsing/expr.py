"""Evaluates arithmetic expressions from TOML files. Each node becomes one of our closures, so they cannot run code."""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

from kperf import limits
from kperf.errors import KperfError, suggest

Lookup = Callable[[str], Any]
Functions = Mapping[str, Callable[..., Any]]
_Node = Callable[[Lookup, Functions], Any]

ARITHMETIC: Functions = {"min": min, "max": max, "abs": abs, "len": len, "ceil": math.ceil, "floor": math.floor}


class ExpressionError(KperfError):
    """An expression is not allowed, or has no value for these inputs."""


def _power(base: float, exponent: float) -> float:
    result = math.pow(base, exponent)  # in floats, so that 9**9**9 overflows at once
    return int(result) if result.is_integer() else result


_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_COMPARE: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
}
_ALLOWED = (
    *_BINARY,
    *_COMPARE,
    *(ast.Constant, ast.Name, ast.Load, ast.BinOp, ast.UnaryOp, ast.USub, ast.Not, ast.Compare, ast.BoolOp),
    *(ast.And, ast.Or, ast.IfExp, ast.Call, ast.List, ast.Subscript, ast.Slice),
)


_NUMBERS = (int, float)


def number(value: Any) -> Any:
    if not isinstance(value, _NUMBERS):
        raise ExpressionError(f"{value!r} is not a number")
    if not abs(value) <= limits.EXPRESSION_MAGNITUDE:
        raise ExpressionError(f"a value is not finite, or above the limit of {limits.EXPRESSION_MAGNITUDE:g}")
    return value


class Expression:
    def __init__(self, text: str, functions: Collection[str]) -> None:
        """Checks `text`, which may call only the named `functions`."""
        if len(text) > limits.EXPRESSION_CHARS:
            raise ExpressionError(f"an expression is longer than the limit of {limits.EXPRESSION_CHARS} characters")
        self.text = " ".join(text.split())
        self.names: set[str] = set()
        self.calls: set[str] = set()
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ExpressionError(f"{self.text!r} is not an expression") from error
        self._check(tree, functions, 0)
        self._tree = tree

    @cached_property
    def _root(self) -> _Node:
        return _compiled(self._tree)

    def _check(self, node: ast.AST, functions: Collection[str], depth: int) -> None:
        if depth > limits.EXPRESSION_DEPTH:
            raise ExpressionError(f"an expression nests deeper than the limit of {limits.EXPRESSION_DEPTH} levels")
        if not isinstance(node, _ALLOWED):
            raise ExpressionError(f"{self.text!r}: {type(node).__name__} is not allowed; use arithmetic on keys")
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Call):
            name = ast.unparse(children.pop(0))
            if name not in functions:
                raise ExpressionError(f"{self.text!r}: unknown function {name!r}{suggest(name, functions)}")
            self.calls.add(name)
        elif isinstance(node, ast.Name):
            self.names.add(node.id)
        for child in children:
            self._check(child, functions, depth + 1)

    def evaluate(self, lookup: Lookup, functions: Functions) -> Any:
        try:
            return self._root(lookup, functions)
        except (ArithmeticError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ExpressionError(f"{self.text!r} has no value: {error}") from error


def _compiled(node: ast.expr | None) -> _Node:
    """Returns the node as a closure, which is several times faster than walking the tree for every value."""
    match node:
        case None:  # a bound that a slice leaves out
            return lambda lookup, functions: None
        case ast.Name(id=name):
            return lambda lookup, functions: lookup(name)
        case ast.Constant(value=constant):
            return lambda lookup, functions: constant
        case ast.BinOp(left=left, op=op, right=right):
            return _arithmetic(_BINARY[type(op)], _compiled(left), _compiled(right))
        case ast.Call(func=ast.Name(id=name), args=arguments):
            parts = [_compiled(argument) for argument in arguments]
            return lambda lookup, functions: functions[name](*[part(lookup, functions) for part in parts])
        case ast.IfExp(test=test, body=body, orelse=orelse):
            holds = _compiled(test)
            then = _compiled(body)
            otherwise = _compiled(orelse)
            return lambda lookup, functions: (then if holds(lookup, functions) else otherwise)(lookup, functions)
        case ast.BoolOp(op=op, values=values):
            joined = all if isinstance(op, ast.And) else any
            parts = [_compiled(value) for value in values]
            return lambda lookup, functions: joined(part(lookup, functions) for part in parts)
        case ast.UnaryOp(op=op, operand=operand):
            return _applied(operator.not_ if isinstance(op, ast.Not) else lambda value: -number(value), operand)
        case ast.Compare(left=left, ops=ops, comparators=rest):
            tests = [_COMPARE[type(op)] for op in ops]
            return _applied(lambda *sides: all(map(operator.call, tests, sides, sides[1:])), left, *rest)
        case ast.List(elts=items):
            return _applied(lambda *values: list(values), *items)
        case ast.Subscript(value=value, slice=index):
            return _applied(operator.getitem, value, index)
        case ast.Slice(lower=lower, upper=upper, step=step):
            return _applied(slice, lower, upper, step)
    raise AssertionError(f"unchecked node {node!r}")


def _applied(function: Callable[..., Any], *nodes: ast.expr | None) -> _Node:
    parts = [_compiled(node) for node in nodes]
    return lambda lookup, functions: function(*[part(lookup, functions) for part in parts])


def _arithmetic(function: Callable[[Any, Any], Any], left: _Node, right: _Node) -> _Node:
    def value(lookup: Lookup, functions: Functions) -> Any:
        a = left(lookup, functions)
        b = right(lookup, functions)
        if type(a) is type(b) is int and abs(result := function(a, b)) <= limits.EXPRESSION_MAGNITUDE:
            return result  # the common case, without the cost of three calls
        return number(function(number(a), number(b)))

    return value
