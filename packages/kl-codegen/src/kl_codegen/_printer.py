"""Expressions and text as C++."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kl_core import Expr

_INFIX = {"bit_and": "&", "bit_or": "|", "bit_xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LOGICAL = {"and": "&&", "or": "||"}
_FLOAT_INFIX = {"add": "+", "sub": "-", "mul": "*"}
_FLOAT_OPERANDS = {"to_float", "truediv", "float_pow", "sqrt", "log2"}
_ROUNDING = {"floor", "ceil", "trunc", "round"}


def cpp_string(text: str) -> str:
    """A C++ string literal with exactly this text. All but plain characters become octal escapes."""
    characters = []
    for byte in text.encode(errors="backslashreplace"):
        is_plain = 32 <= byte < 127 and chr(byte) not in '"\\?'
        characters.append(chr(byte) if is_plain else f"\\{byte:03o}")
    return '"' + "".join(characters) + '"'


def cpp_expr(expr: Expr, symbols: Sequence[str], *, as_float: bool = False) -> str:
    """`expr` as C++. The code may use `kl::Math m`, and the array `s` of the sizes in the order of `symbols`."""
    text = _print(expr, symbols)
    return f"double({text})" if as_float and not expr.is_float else text


def _print(expr: Expr, symbols: Sequence[str]) -> str:
    op = expr.op
    if op == "symbol":
        return f"s[{symbols.index(str(expr.value))}]"
    if op == "int":
        return "INT64_MIN" if expr.value == -(2**63) else f"{expr.value}L"
    if op == "float":
        return _double(float(str(expr.value)))
    if op == "select":
        test = _print(expr.args[0], symbols)
        yes, no = (cpp_expr(arg, symbols, as_float=expr.is_float) for arg in expr.args[1:])
        return f"({test} != 0 ? {yes} : {no})"
    floats = op in _FLOAT_OPERANDS or any(arg.is_float for arg in expr.args)
    args = [cpp_expr(arg, symbols, as_float=floats) for arg in expr.args]
    if op == "to_float" or (op in _ROUNDING and not floats):
        return args[0]
    if op == "not":
        return f"kl::Int({args[0]} == 0)"
    if op in _LOGICAL:
        return f"kl::Int({args[0]} != 0 {_LOGICAL[op]} {args[1]} != 0)"
    if op in _INFIX:
        return f"kl::Int({args[0]} {_INFIX[op]} {args[1]})"
    if floats and op in _FLOAT_INFIX:
        return f"({args[0]} {_FLOAT_INFIX[op]} {args[1]})"
    return f"m.{op}({', '.join(args)})"


def _double(value: float) -> str:
    if math.isnan(value):
        return '__builtin_nan("")'
    if math.isinf(value):
        return "-__builtin_inf()" if value < 0 else "__builtin_inf()"
    return repr(value)
