"""Reads `dynamic_shapes`, in the forms that `torch.export` takes."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kl_core import Expr, SizeSource, Symbol, UsageError
from kl_trace._example import Example
from kl_trace._layout import Arrangement, order_of

_FORMS = "Give each input None, or a dict such as {0: torch.export.Dim('batch', min=1, max=8)}."


@dataclass(frozen=True)
class Axis:
    """A dimension of size `scale * symbol + offset`."""

    symbol: str
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Declaration:
    """`automatic` sizes were not named by the user: they vary only as far as the model lets them.

    The inputs are dense, with their axes in `orders` as `order_of` gives them. With an `arrangement` they lie as
    that says instead, which only a trace of fixed shapes can do, and no graph.
    """

    shapes: tuple[tuple[int | Axis, ...], ...]
    symbols: tuple[Symbol, ...]
    example: dict[str, int]
    automatic: frozenset[str]
    orders: tuple[tuple[int, ...], ...]
    arrangement: Arrangement | None = None

    def exprs(self, index: int) -> tuple[Expr, ...]:
        return tuple(
            Expr.of(dim)
            if isinstance(dim, int)
            else Expr.call("add", Expr.call("mul", dim.scale, dim.symbol), dim.offset)
            for dim in self.shapes[index]
        )

    def at(self, sizes: Mapping[str, Any]) -> list[list[Any]]:
        """The inputs' shapes. The sizes may be `SymInt`s."""
        return [
            [dim if isinstance(dim, int) else dim.scale * sizes[dim.symbol] + dim.offset for dim in shape]
            for shape in self.shapes
        ]

    @property
    def sources(self) -> tuple[SizeSource, ...]:
        found: dict[str, SizeSource] = {}
        for tensor, shape in enumerate(self.shapes):
            for axis, dim in enumerate(shape):
                if isinstance(dim, Axis):
                    found.setdefault(dim.symbol, SizeSource(dim.symbol, tensor, axis, dim.scale, dim.offset))
        return tuple(found[symbol.name] for symbol in self.symbols)

    def without(self, name: str, other: str | None = None) -> Declaration:
        """With the automatic size `name` fixed at its example, or made the same as `other`."""
        new = self.example[name] if other is None else Axis(other)
        return dataclasses.replace(
            self,
            shapes=tuple(tuple(new if dim == Axis(name) else dim for dim in shape) for shape in self.shapes),
            symbols=tuple(symbol for symbol in self.symbols if symbol.name != name),
            example={key: size for key, size in self.example.items() if key != name},
            automatic=self.automatic - {name},
        )


def declare(module: torch.nn.Module, example: Example, dynamic_shapes: Any, dynamic_max: int) -> Declaration:
    if type(dynamic_max) is not int or not 1 <= dynamic_max < 2**62:
        raise UsageError(f"dynamic_max is {dynamic_max!r}.", "Give a positive integer.")
    specs: list[Any] = [None] * len(example.tensors)
    if dynamic_shapes is True:
        specs = [[torch.export.Dim.AUTO] * tensor.ndim for tensor in example.tensors]
    elif dynamic_shapes is not None and dynamic_shapes is not False:
        if hasattr(dynamic_shapes, "dynamic_shapes"):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, example.args, example.kwargs)
        specs = list(_by_tensor([*example.args, *example.kwargs.values()], _by_argument(example, dynamic_shapes)))
    reader = _Reader(dynamic_max)
    shapes = [reader.shape(*entry) for entry in zip(example.labels, example.tensors, specs, strict=True)]
    symbols, orders = tuple(reader.symbols.values()), tuple(map(order_of, example.tensors))
    return Declaration(tuple(shapes), symbols, reader.example, frozenset(reader.automatic), orders)


def _by_argument(example: Example, given: Any) -> list[Any]:
    count = len(example.args) + len(example.kwargs)
    if isinstance(given, Mapping):
        known = {*example.signature.parameters, *example.kwargs}
        for name in given.keys() - known:
            raise UsageError(f"dynamic_shapes names {name!r}, which is no argument of forward.", _FORMS)
        specs: list[Any] = []
        for name, parameter in example.signature.parameters.items():
            if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
                specs += list(given.get(name) or [None] * (len(example.args) - len(specs)))
            elif len(specs) < len(example.args):
                specs.append(given.get(name))
        given = [*specs, *map(given.get, example.kwargs)]
    if not isinstance(given, (tuple, list)) or len(given) not in (count, len(example.args)):
        came = f"{len(given)} entries" if isinstance(given, (tuple, list)) else f"a {type(given).__name__}"
        raise UsageError(f"dynamic_shapes: expected True or one entry for each of {count} inputs, got {came}.", _FORMS)
    return [*given, *[None] * (count - len(given))]


def _by_tensor(value: Any, spec: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield spec
    elif isinstance(value, (Mapping, tuple, list)):
        keys = list(value) if isinstance(value, Mapping) else range(len(value))
        for key in keys:
            try:
                inner = None if spec is None else spec.get(key) if isinstance(value, Mapping) else spec[key]
            except (AttributeError, LookupError, TypeError):
                raise UsageError("dynamic_shapes is not nested as the inputs are.", _FORMS) from None
            yield from _by_tensor(value[key], inner)


class _Reader:
    def __init__(self, dynamic_max: int) -> None:
        self.dynamic_max = dynamic_max
        self.symbols: dict[str, Symbol] = {}
        self.example: dict[str, int] = {}
        self.automatic: set[str] = set()

    def shape(self, label: str, tensor: torch.Tensor, spec: Any) -> tuple[int | Axis, ...]:
        if isinstance(spec, Sequence) and not isinstance(spec, str) and len(spec) == tensor.ndim:
            spec = dict(enumerate(spec))
        spec = {} if spec is None else spec
        if not isinstance(spec, Mapping) or any(
            type(a) is not int or not -tensor.ndim <= a < tensor.ndim for a in spec
        ):
            raise UsageError(f"dynamic_shapes has {spec!r} for {label!r}, which has {tensor.ndim} axes.", _FORMS)
        dims = {axis % tensor.ndim: dim for axis, dim in spec.items()}
        return tuple(self._axis(label, axis, size, dims.get(axis)) for axis, size in enumerate(tensor.shape))

    def _axis(self, label: str, axis: int, size: int, dim: Any) -> int | Axis:
        where = f"Axis {axis} of {label!r}"
        hint = getattr(getattr(dim, "type", None), "name", None)
        if dim is None or hint == "STATIC" or (type(dim) is int and dim == size) or (hint == "AUTO" and size == 0):
            return size
        if hint is not None:
            name = f"{re.sub(r'[^A-Za-z0-9]+', '_', label).strip('_')}_{axis}"
            while name in self.symbols:
                name += "_"
            self.automatic.update([name] if hint == "AUTO" else [])
            return self._add(where, Axis(name), size, dim.min, dim.max)
        if isinstance(dim, str):
            return self._add(where, Axis(dim), size, None, None)
        if not isinstance(dim, torch.export.Dim):
            raise UsageError(f"{where} has size {size}, and dynamic_shapes has {dim!r} for it.", _FORMS)
        root, line = getattr(dim, "root", dim), getattr(dim, "fn", lambda n: n)
        return self._add(where, Axis(root.__name__, line(1) - line(0), line(0)), size, root.min, root.max)

    def _add(self, where: str, axis: Axis, size: int, low: Any, high: Any) -> Axis:
        name = axis.symbol
        value, rest = divmod(size - axis.offset, axis.scale)
        bounded = high is not None and high < 2**62
        low = max(int(low or 1), 1, -((axis.offset - 1) // axis.scale))
        high = int(high) if bounded else max(self.dynamic_max, value)
        if rest or not low <= value <= high:
            raise UsageError(
                f"{where} has size {size} in the example, which {name!r} with its range {low}..{high} cannot give.",
                "Widen the Dim, or use another example. Sizes start at 1.",
            )
        if self.example.setdefault(name, value) != value:
            raise UsageError(
                f"{where} makes {name!r} {value} in the example, and an earlier axis makes it {self.example[name]}.",
                "Give axes that differ Dims of their own.",
            )
        known = self.symbols.get(name, Symbol(name, low, high))
        self.symbols[name] = Symbol(name, max(low, known.low), min(high, known.high))
        return axis
