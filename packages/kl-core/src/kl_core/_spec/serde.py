"""JSON for the data model, driven by its type annotations. Reading is strict."""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from typing import Any, TypeVar

from kl_core._errors import BundleError, ExpressionError
from kl_core._spec.expr import OPERATORS, Expr

T = TypeVar("T")

MAX_DEPTH = 100
RECOMPILE = "Copy the bundle again, or compile the model again."


def encode(value: Any) -> Any:
    """Plain JSON data. An expression is an integer, a size's name, or `[operator, operands...]`."""
    if isinstance(value, Expr):
        if value.op == "float":
            return ["float", value.value]
        return [value.op, *map(encode, value.args)] if value.args else value.value
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [encode(item) for item in value]
    return value


def parse(text: str | bytes, what: str) -> dict[str, Any]:
    """The JSON object in `text`. `what` names it in errors."""
    too_deep = BundleError(f"Cannot read {what}: it nests deeper than the limit of {MAX_DEPTH}.", RECOMPILE)
    try:
        document = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BundleError(f"Cannot read {what}: it is not JSON ({error}).", RECOMPILE) from None
    if not isinstance(document, dict):
        raise BundleError(f"Cannot read {what}: it is not a JSON object.", RECOMPILE)
    # Descend one level at a time. Any container that is left after MAX_DEPTH levels lies too deep.
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        items = (item for node in level for item in (node.values() if type(node) is dict else node))
        level = [item for item in items if type(item) in (dict, list)]
    if level:
        raise too_deep
    return document


def decode(kind: type[T], data: Any, what: str) -> T:
    """An instance of `kind`, from its JSON form.

    `data` comes from `parse`, which bounds its depth.
    """
    try:
        return typing.cast(T, _decode(kind, data))
    except _Mismatch as error:
        where = "".join(reversed(error.path)).lstrip(".") or "the top level"
        raise BundleError(f"Cannot read {what}: at {where[:300]}, {str(error)[:300]}.", RECOMPILE) from None


class _Mismatch(Exception):
    """Raised for JSON that does not fit its type. It collects the path to the place."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[str] = []


@functools.cache
def _fields(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


@functools.cache
def _generic(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


def _child(kind: Any, data: Any, step: str) -> Any:
    try:
        return _decode(kind, data)
    except _Mismatch as error:
        error.path.append(step)
        raise


def _expect(data: Any, kind: type) -> None:
    if type(data) is not kind:
        raise _Mismatch(f"expected {kind.__name__}, found {type(data).__name__}")


def _decode(kind: Any, data: Any) -> Any:
    if kind in (str, int, bool, float):
        _expect(data, kind)
        return data
    if kind is Expr or dataclasses.is_dataclass(kind):
        try:
            return _decode_expr(data) if kind is Expr else _decode_object(kind, data)
        except (ValueError, ExpressionError) as error:
            raise _Mismatch(str(error).rstrip(".")) from None
    origin, parts = _generic(kind)
    if origin is typing.Literal:
        if data not in parts:
            raise _Mismatch(f"expected one of {', '.join(map(str, parts))}")
        return data
    if origin in (typing.Union, types.UnionType):
        if type(data) in parts:
            return data
        return _decode(next(part for part in parts if part is not types.NoneType), data)
    if origin is dict:
        _expect(data, dict)
        return {key: _child(parts[1], item, f"[{key!r}]") for key, item in data.items()}
    _expect(data, list)
    if parts[-1] is Ellipsis:
        parts = parts[:1] * len(data)
    if len(parts) != len(data):
        raise _Mismatch(f"expected {len(parts)} items, found {len(data)}")
    return tuple(_child(parts[i], item, f"[{i}]") for i, item in enumerate(data))


def _decode_object(kind: Any, data: Any) -> Any:
    _expect(data, dict)
    known = _fields(kind)
    if unknown := data.keys() - known.keys():
        raise _Mismatch(f"the field {next(iter(unknown))!r} is unknown")
    for field in dataclasses.fields(kind):
        optional = field.default is not dataclasses.MISSING or callable(field.default_factory)
        if field.name not in data and not optional:
            raise _Mismatch(f"the field {field.name!r} is missing")
    return kind(**{key: _child(known[key], item, f".{key}") for key, item in data.items()})


_leaf = functools.lru_cache(maxsize=1024)(Expr.of)


def _decode_expr(data: Any) -> Expr:
    if type(data) in (int, str):
        return _leaf(data)
    _expect(data, list)
    if len(data) == 2 and data[0] == "float" and isinstance(data[1], str):
        return Expr.of(float(data[1]))
    if not data or not isinstance(data[0], str) or data[0] not in OPERATORS:
        raise _Mismatch("an expression has no known operator")
    return Expr(data[0], tuple(_decode(Expr, item) for item in data[1:]))
