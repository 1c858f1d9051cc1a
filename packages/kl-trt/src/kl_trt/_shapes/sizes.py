"""Reads the expressions that the graph holds as the names of its dynamic dimensions."""

from __future__ import annotations

import ast
import functools

import onnx_ir as ir

from kl_core import Domain, Expr, ExpressionError

_INFIX = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Div: "truediv"}


def shape_of(value: ir.Value, domain: Domain) -> tuple[Expr, ...] | None:
    """A value's shape as expressions of the model's sizes, or None if it has another dimension."""
    if value.shape is None:
        return None
    dims = [_dimension(str(dim)) for dim in value.shape]
    known = tuple(dim for dim in dims if dim is not None and dim.symbols <= domain.names)
    return known if len(known) == len(dims) else None


@functools.lru_cache(maxsize=1024)
def _dimension(text: str) -> Expr | None:
    try:
        return _parse(ast.parse(text, mode="eval").body)
    except (SyntaxError, ExpressionError):
        return None


def _parse(node: ast.expr) -> Expr:
    if isinstance(node, ast.Name):
        return Expr.of(node.id)
    if isinstance(node, ast.Constant) and isinstance(node.value, (int, float)):
        return Expr.of(node.value)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return Expr.call("sub", 0, _parse(node.operand))
    if isinstance(node, ast.BinOp) and type(node.op) in _INFIX:
        return Expr.call(_INFIX[type(node.op)], _parse(node.left), _parse(node.right))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return Expr.call(node.func.id, *map(_parse, node.args))
    raise SyntaxError(ast.dump(node))
