"""Has Triton's own binder specialise a launch, and reads from its answer what the cubin assumes."""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

from kl_core import Expr, fold
from kl_trace._compat.triton_api import ASTSource, Binder, GluonASTSource, JITFunction, knobs
from kl_trace._ir.call import Descriptor, KernelCall, Pointer, Varying, identify, map_arguments
from kl_trace._ir.tape import leaves
from kl_trace._kernels.archs import Arch


def divisible(value: Expr) -> Expr:
    """The condition under which Triton specialises an integer or an offset as aligned."""
    return Expr.call("eq", Expr.call("mod", value, 16), 0)


def is_one(value: Expr) -> Expr:
    """The condition under which Triton makes an integer a constant."""
    return Expr.call("eq", value, 1)


def fits_32_bits(value: Expr) -> Expr:
    """The condition under which Triton passes an integer as an i32."""
    return Expr.call("and", Expr.call("le", -(2**31), value), Expr.call("lt", value, 2**31))


@dataclass(frozen=True)
class Leaf:
    """One argument, or one item of a tuple argument. `type` is Triton's, such as "i32" or "constexpr"."""

    name: str
    value: Any
    stand_in: Any
    type: str
    aligned: bool = False
    type_is_fixed: bool = False

    def assumptions(self) -> list[Expr]:
        """The conditions on the sizes under which Triton would specialise this argument as it did."""
        if isinstance(self.value, Pointer):
            return [divisible(self.value.offset)] if self.aligned else []
        if not isinstance(self.value, Varying):
            return []
        value = self.value.value
        if self.type == "constexpr":
            return [Expr.call("eq", value, self.stand_in)]
        assumed = [divisible(value)] if self.aligned else []
        if self.value.type is int and not self.type_is_fixed:
            assumed.append(fits_32_bits(value) if self.type == "i32" else Expr.call("not", fits_32_bits(value)))
        return assumed


@dataclass(frozen=True)
class Binding:
    """A call as Triton has specialised it for one cubin.

    `arguments` are nested as the call's, with a `Leaf` for each item.
    """

    call: KernelCall
    arch: Arch
    source: Any
    options: dict[str, Any]
    arguments: dict[str, Any]
    option_leaves: tuple[Leaf, ...]

    @property
    def leaves(self) -> list[Leaf]:
        return leaves(self.arguments, Leaf)

    @functools.cached_property
    def guard(self) -> Expr:
        return fold("and", [test for leaf in (*self.leaves, *self.option_leaves) for test in leaf.assumptions()])

    @functools.cached_property
    def key(self) -> str:
        """A text that is equal for bindings that share a cubin."""
        constants = map_arguments(self.source.constants, identify)
        return repr((identify(self.call.kernel), self.source.signature, constants, self.source.attrs, self.options))


class _Source(ASTSource):  # type: ignore[misc]
    """A kernel's source for Triton's compiler, with a hash that covers all that it depends on.

    Triton's hash misses some of what a kernel captures, such as a constant that it reads from a module.
    """

    def hash(self) -> str:
        functions = map_arguments([self.fn, *self.constants.values()], identify)
        return hashlib.sha256(f"{super().hash()}{functions}".encode()).hexdigest()


class _GluonSource(_Source, GluonASTSource):  # type: ignore[misc]
    """The same for a Gluon kernel."""


class _Address:
    """Stands for a tensor before Triton's binder, which asks only for its dtype and its address."""

    def __init__(self, dtype: Any, address: int) -> None:
        self.dtype, self._address = dtype, address

    def data_ptr(self) -> int:
        return self._address


def _stand_in(point: Mapping[str, int], assumed: Set[Expr], value: Any) -> Any:
    """An argument that shows Triton the properties in `assumed`, and no others."""
    if isinstance(value, Pointer):
        aligned = divisible(value.offset)
        return _Address(value.seen_as, 0 if aligned in assumed or aligned == Expr.of(1) else 8)
    if isinstance(value, Descriptor):
        descriptor = object.__new__(value.kind)
        sizes = {name: [size.integer(point) for size in getattr(value, name)] for name in ("shape", "strides")}
        vars(descriptor).update(copy.deepcopy(value.settings), base=_Address(value.base.seen_as, 0), **sizes)
        return descriptor
    if not isinstance(value, Varying):
        return value
    number = value.type(value.value.evaluate(point))
    if value.constexpr or value.type is not int or is_one(value.value) in assumed:
        return number
    # Any number will do that has the right width and divisibility, and is not 1.
    high_bits = 0 if -(2**31) <= number < 2**31 else 2**32
    low_bits = 16 if divisible(value.value) in assumed else 3
    return high_bits + low_bits


@functools.lru_cache(256)
def _binder(kernel: JITFunction, identity: int, arch: Arch, plain: frozenset[str]) -> Binder:
    """Kernels with the same source compare equal, so the cache takes their `identity` too."""
    return Binder(kernel, arch.target, plain)


def bind(call: KernelCall, arch: Arch, point: Mapping[str, int], assumed: Set[Expr]) -> Binding:
    """Specialise a call on the properties in `assumed`. Constexprs and integer widths are those at `point`."""
    kernel = call.kernel
    stand_in = functools.partial(_stand_in, point, assumed)
    values = map_arguments(call.arguments, stand_in)
    given = map_arguments(call.options, stand_in)
    keywords = {**given, "debug": bool(given.get("debug", kernel.debug) or knobs.runtime.debug)}
    plain = (name for name, value in call.arguments.items() if isinstance(value, Varying) and not value.constexpr)
    binder = _binder(kernel, id(kernel), arch, frozenset(plain))
    options, signature, constants, attributes = binder.specialise(values, keywords)

    def describe(name: str, path: tuple[int, ...], value: Any, shown: Any, kind: Any, fixed: bool) -> Any:
        if not isinstance(value, (tuple, list)):
            aligned = kind != "constexpr" and ["tt.divisibility", 16] in attributes.get(path, [])
            return Leaf(name, value, shown, kind, aligned, fixed)
        kinds = [kind] * len(value) if isinstance(kind, str) else kind
        items = enumerate(zip(value, shown, kinds, strict=True))
        made: Iterator[Any] = (describe(f"{name}[{i}]", (*path, i), *item, False) for i, item in items)
        return type(value)(*made) if hasattr(value, "_fields") else tuple(made)

    arguments = {}
    for position, parameter in enumerate(kernel.params):
        name = parameter.name
        fixed = bool(parameter.annotation_type)
        arguments[name] = describe(name, (position,), call.arguments[name], values[name], signature[name], fixed)
    option_leaves = tuple(Leaf(name, value, given[name], "constexpr") for name, value in call.options.items())
    source = (_GluonSource if kernel.is_gluon() else _Source)(kernel, signature, constants, attributes)
    return Binding(call, arch, source, dict(vars(options)), arguments, option_leaves)


def properties(call: KernelCall) -> tuple[list[Expr], list[Expr], list[Expr]]:
    """What varies in a call: values that need a cubin each, divisibilities, and equalities to 1."""
    splits: list[Expr] = []
    alignments: list[Expr] = []
    ones: list[Expr] = []
    for value in leaves([call.arguments, call.options], (Pointer, Varying)):
        if isinstance(value, Pointer) and value.offset.symbols:
            alignments.append(divisible(value.offset))
        elif isinstance(value, Varying) and value.constexpr:
            splits.append(value.value)
        elif isinstance(value, Varying) and value.type is int:
            splits.append(fits_32_bits(value.value))
            alignments.append(divisible(value.value))
            ones.append(is_one(value.value))
    return list(dict.fromkeys(splits)), list(dict.fromkeys(alignments)), list(dict.fromkeys(ones))


def bind_exactly(call: KernelCall, arch: Arch, point: Mapping[str, int]) -> Binding:
    """Specialise a call as Triton's JIT would at the sizes `point`."""
    _, alignments, ones = properties(call)
    return bind(call, arch, point, {test for test in (*alignments, *ones) if test.evaluate(point)})
