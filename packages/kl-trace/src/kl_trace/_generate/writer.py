"""Writes values as the lines of a Triton function."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kl_trace._generate.index import Atom, Div, Index, Lookup, Var, free_in
from kl_trace._generate.ops import LIBDEVICE, Fold, Op
from kl_trace._generate.parameters import FunctionParameter, Passed, Role
from kl_trace._generate.rewrite import find, walk
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.values import (
    FAULT_WORD,
    TRUE,
    Apply,
    Constant,
    IndexValue,
    Inside,
    Load,
    Local,
    SizeValue,
    Value,
)
from kl_trace._generate.widths import NARROW, Widths
from kl_trace._sizes.arithmetic import at_most, ceil_div, known_factor, plain
from kl_trace._sizes.symbols import Size

_INFIX = {
    Op.ADD: "+",
    Op.SUB: "-",
    Op.MUL: "*",
    Op.FAST_DIV: "/",
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
    Op.SHIFT_LEFT: "<<",
    Op.SHIFT_RIGHT: ">>",
    Op.EQ: "==",
    Op.NE: "!=",
    Op.LT: "<",
    Op.LE: "<=",
}
FORMS = {
    **{op: f"libdevice.{op}" for op in LIBDEVICE},
    **{op: f"tl.{op}" for op in (Op.ABS, Op.CEIL, Op.FLOOR, Op.FMA, Op.WHERE)},
    Op.DIV: "tl.div_rn",
    Op.SQRT: "tl.sqrt_rn",
    Op.ERFCX: "libdevice.erfcx",
    Op.FAST_EXP: "tl.exp",
    **{op: str(op) for op in (Op.INTEGER_POWER, Op.QUOTIENT, Op.REMAINDER, Op.PICK_BITS)},  # `helpers` defines these.
}
"""The functions that elementwise operators become. The others are infix, or have a line in `Writer._apply`."""

_TYPE_NAMES = {torch.bool: "int1", torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5"}
_BYTE_FLOATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}
_VECTOR = 8  # Elements in the widest load of a 16-bit type.


def type_name(dtype: torch.dtype) -> str:
    """A dtype, as Triton source."""
    return f"tl.{_TYPE_NAMES.get(dtype, str(dtype).removeprefix('torch.'))}"


def arithmetic(op: Op, left: str, right: str, dtype: torch.dtype) -> str:
    """A sum, difference or product of the model's values, as Triton source.

    PyTorch's integers wrap around. Where 32 bits may do so, the source says it, since any other overflow is a fault.
    """
    if dtype.is_floating_point or dtype.itemsize == 8:
        return f"{left} {_INFIX[op]} {right}"
    return f"tl.{op}({left}, {right}, sanitize_overflow=False)"


@dataclass(frozen=True)
class _Bound:
    """A loop variable in the code.

    `mask` names the test of its range, if some lanes fall outside. `serial` orders variables by when they were bound.
    """

    name: str
    mask: str | None
    is_block: bool
    serial: int


class Writer:
    """Writes the body of one Triton function. Every block of values in it has two axes.

    `widths` says which sizes and indices have 32 bits. A writer that `loads_early` is for a launch that starts before
    the previous one has finished.

    `parameters` has the parameter for each buffer, `Tiles` or size that the body uses. The cubin should be specialised
    on whether 16 divides the sizes in `aligning`.
    """

    def __init__(self, target: Target, widths: Widths, *, loads_early: bool) -> None:
        self.target = target
        self.wide = widths.wide
        self._widths = widths
        self._loads_early = loads_early
        self.lines: list[str] = []
        self.parameters: dict[Passed, FunctionParameter] = {}
        self.aligning: set[Size] = set()
        self._names: ChainMap[Any, Any] = ChainMap()
        self._spans: dict[str, frozenset[Var]] = {}
        self._indent = 1
        self._count = 0

    def line(self, *lines: str) -> None:
        self.lines += ["    " * self._indent + text for text in lines]

    def let(self, text: str, stem: str = "v") -> str:
        """The name of a variable that holds `text`."""
        if text.isidentifier():
            return text
        if text not in self._names:
            self._names[text] = self.fresh(stem)
            self.line(f"{self._names[text]} = {text}")
        return str(self._names[text])

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    @contextlib.contextmanager
    def scope(self, header: str | None = None) -> Iterator[None]:
        """What is computed inside is forgotten afterwards. With a `header`, it is an indented block."""
        outer_indent = self._indent
        if header:
            self.line(header)
            self._indent += 1
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self._indent = outer_indent

    def bind(
        self, axis: Var, text: str, stem: str, *, is_block: bool = False, overshoots: bool = False, stop: str = ""
    ) -> str:
        """Give the loop variable `axis` the value `text`, and return its name.

        If some lanes may pass the axis's size, it `overshoots`, and loads and stores are masked there. With a `stop`,
        they are masked from that value on.
        """
        name = self.fresh(stem)
        self.line(f"{name} = tl.cast({text}, tl.int64)" if self.wide else f"{name} = {text}")
        if overshoots and not stop:
            stop = self.size(axis.size)
        if stop:
            self.line(f"{name}_in = {name} < {stop}")
        self._names[axis] = _Bound(name, f"{name}_in" if stop else None, is_block, self._count)
        return name

    def bind_block(self, axis: Var, start: str, block: int, stem: str, *, across: bool) -> str:
        """Bind `axis` to `block` consecutive values from `start`, which is a multiple of `block`.

        The values run down the rows of a tile, or `across` its columns.
        """
        lanes = f"tl.arange(0, {block})[{'None, :' if across else ':, None'}]"
        text = lanes if start == "0" else f"{start} + {lanes}"
        fits = axis.size == block if start == "0" else known_factor(axis.size) % block == 0
        return self.bind(axis, text, stem, is_block=True, overshoots=not fits)

    def range_mask(self, axes: Iterable[Var]) -> list[str]:
        """The names of the tests that keep these variables within their ranges."""
        bound: list[_Bound] = sorted((self._names[axis] for axis in axes), key=lambda one: one.serial)
        return [one.mask for one in bound if one.mask]

    def define(self, value: Value, name: str) -> None:
        """Say that the variable `name` holds `value` already."""
        self._names[value] = name

    def parameter(self, passed: Passed, role: Role) -> str:
        """The name of the parameter for `passed`, which is added at its first use."""
        if passed not in self.parameters:
            earlier = [other for other in self.parameters.values() if other.role is role]
            self.parameters[passed] = FunctionParameter(f"{role.value}{len(earlier)}", role)
        return self.parameters[passed].name

    def size(self, size: Size, *, aligns: bool = False) -> str:
        """A size, as Triton source.

        `aligns`: whether the size decides the alignment of loads, as a row's stride does. The kernel then gets a
        variant for its multiples of 16. A template may call this for that effect alone.
        """
        size = plain(size)
        if isinstance(size, int):
            return str(size) if abs(size) < NARROW else f"tl.cast({size}, tl.int64)"
        is_narrow = self._widths.holds_size(size)
        low, high = self.target.interval(size)
        # A size that may overflow even 64 bits is left whole to the plugin, which fails where it does.
        factor = known_factor(size) if is_narrow or max(-low, high) < 2**63 else 1
        rest = plain(size / factor)
        if aligns and factor % _VECTOR:
            self.aligning.add(rest)
        name = self.parameter(rest, Role.SIZE)
        if not is_narrow:
            name = f"tl.cast({name}, tl.int64)"
        return name if factor == 1 else f"({factor} * {name})"

    def blocks(self, size: Size, block: int) -> str:
        """How many blocks cover `size`, in a type that holds `size` too."""
        count = self.size(ceil_div(size, block))
        return f"tl.cast({count}, tl.int64)" if self.wide else count

    def index(self, index: Index) -> str:
        """An index, in a type that holds all its values."""
        return self._sum(index, narrow=self._widths.holds_index(index), aligns=False)

    def _offset(self, position: Index) -> str:
        """The position of an access in its buffer."""
        return self._sum(position, narrow=self._widths.holds_terms(position), aligns=True)

    def _sum(self, index: Index, *, narrow: bool, aligns: bool) -> str:
        """An index, with its terms in the order in which their variables were bound: loop invariants come first."""

        def bound_at(atom: Atom) -> int:
            return max((self._names[axis].serial for axis in free_in(atom)), default=0)

        terms = []
        if index.constant != 0 or not index.terms:
            terms.append(self.size(index.constant, aligns=aligns))
        for atom in sorted(index.terms, key=bound_at):
            factor = index.terms[atom]
            name = self._atom(atom)
            if not (narrow or self.wide):
                name = self.let(f"tl.cast({name}, tl.int64)", "i")
            terms.append(name if factor == 1 else f"{name} * {self.size(factor, aligns=aligns)}")
        return " + ".join(terms)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return str(self._names[atom].name)
        if isinstance(atom, Lookup):
            bits = 32 if self._widths.holds_size(atom.size) else 64
            return self.let(f"{self.value(atom.value)}.to(tl.int{bits})", "i")
        inner = self.let(self.index(atom.index), "i")
        return self.let(f"{inner} {'//' if isinstance(atom, Div) else '%'} {self.size(atom.divisor)}", "i")

    def value(self, root: Value) -> str:
        """Write the lines that compute `root`, unless earlier ones do, and return the name of its variable."""
        for value in walk([root], self._names.__contains__):
            if value not in self._names and (value is root or not isinstance(value, Constant)):
                self._names[value] = self.let(self._compute(value))
        return str(self._names[root])

    def wait(self, values: Sequence[Value] = ()) -> None:
        """Wait for the previous launch, if this one starts early. The weights in `values` are loaded first."""
        if self._loads_early:
            for site in find(Load, values):
                is_weight = site.buffer.data is not None and site.dtype.is_floating_point
                if is_weight and not site.children and all(axis in self._names for axis in site.free):
                    self.value(site)
            self.line("tl.extra.cuda.gdc_wait()")

    def define_result(self, name: str, axes: Iterable[Var]) -> None:
        """Say along which block variables the template's local variable `name` runs."""
        self._spans[name] = frozenset(axes)

    def store(self, stores: Sequence[Store]) -> None:
        """Write the stores. All their loads come first, since one store may replace what another's value reads."""
        statements = [self._store_statement(store) for store in stores]
        self.line(*statements)

    def _store_statement(self, store: Store) -> str:
        value = self.value(store.value)
        position = store.position
        free = store.free.union(*(self._spans[local.name] for local in find(Local, store.values)))
        reports_fault = store.buffer is FAULT_WORD
        name = self.parameter(store.buffer, Role.FAULT if reports_fault else Role.OUTPUT)

        place = f"{name} + ({self._offset(position)})"
        # The pointers must have the value's shape, also along an axis of size 1.
        for block in self._block_names(free - position.free):
            place += f" + 0 * {block}"
        if not self._block_names(free):
            place += " + tl.zeros((1, 1), tl.int32)"

        masks = self.range_mask(free)
        if store.mask is not TRUE:
            masks.append(self.value(store.mask))
        if reports_fault:
            masks.append(f"({name}.to(tl.int64) != 0)")

        arguments = f"{place}, {value}"
        if masks:
            arguments += f", {' & '.join(masks)}"
        if store.atomic is None:
            return f"tl.store({arguments})"
        atomic = "add" if store.atomic is Fold.SUM else store.atomic
        return f'tl.atomic_{atomic}({arguments}, sem="relaxed")'

    def _block_names(self, axes: Iterable[Var]) -> list[str]:
        return sorted(self._names[axis].name for axis in axes if self._names[axis].is_block)

    def _load(self, site: Load) -> str:
        position = site.position
        name = self.parameter(site.buffer, Role.INPUT if site.buffer.data is None else Role.WEIGHT)
        place = f"{name} + ({self._offset(position)})"
        masks = self.range_mask(site.free)
        if site.mask is not None:
            masks.append(self.value(site.mask))
        if not masks:
            return f"tl.load({place})"
        if not self._block_names(position.free):
            place += " + tl.zeros((1, 1), tl.int32)"
        return f"tl.load({place}, {' & '.join(masks)}, {'0.0' if site.dtype.is_floating_point else '0'})"

    def _compute(self, value: Value) -> str:
        """The expression for a value whose children have been written."""
        if isinstance(value, Apply):
            return self._apply(value)
        if isinstance(value, Load):
            return self._load(value)
        if isinstance(value, Constant) and self.target.carrier(value.dtype) != value.dtype:
            bits = torch.tensor(value.number, device="cpu").to(value.dtype).view(torch.uint8)
            return f"tl.full((), {int(bits)}, tl.uint8)"
        if isinstance(value, Constant):
            return _constant(value)
        if isinstance(value, Local):
            return value.name
        if isinstance(value, SizeValue):
            is_float = self.target.expr(value.size).is_float
            number = self.parameter(value.size, Role.NUMBER) if is_float else self.size(value.size)
            return f"tl.cast({number}, {type_name(value.dtype)})"
        if isinstance(value, IndexValue):
            return f"tl.cast({self.index(value.index)}, {type_name(value.dtype)})"
        assert isinstance(value, Inside), "templates write the reductions and their own results"
        return self._inside(value.index, value.size)

    def _inside(self, index: Index, size: Size) -> str:
        """The test `0 <= index < size`, without a half that is always true."""
        bits = 32 if self._widths.holds_index(index) else 64
        name = self.let(f"tl.cast({self.index(index)}, tl.int{bits})", "i")
        bounds = index.bounds()
        tests = []
        if bounds is None or not at_most(0, bounds[0]):
            tests.append(f"({name} >= 0)")
        if bounds is None or not at_most(bounds[1], size - 1):
            tests.append(f"({name} < {self.size(size)})")
        return " & ".join(tests)

    def _apply(self, value: Apply) -> str:
        op, dtype = value.op, value.dtype
        if op in (Op.ADD, Op.SUB, Op.MUL):
            return arithmetic(op, *self._operands(*value.operands), dtype)
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(self._operands(*value.operands))
        if op is Op.FMA and dtype == torch.float32:
            return f"tl.fma({', '.join(map(self._operand, value.operands))})"
        names = [self.value(operand) for operand in value.operands]
        if op is Op.CAST and _drops_bits(value.operands[0].dtype, dtype):
            # Triton takes a run of consecutive numbers for one even after it has wrapped. The mask hides the run.
            return f"({names[0]} & {2 ** (8 * dtype.itemsize) - 1}).to({type_name(dtype)})"
        if op is Op.CAST:
            return self.cast(names[0], value.operands[0].dtype, dtype)
        if op is Op.BITCAST:
            return f"{names[0]}.to({type_name(self.target.carrier(dtype))}, bitcast=True)"
        if op is Op.PICK_BITS and any(self._names[axis].is_block for axis in value.operands[1].free):
            return f"pick_bits_singly({', '.join(names)})"  # The two elements of a register may differ in their shifts.
        if op is Op.NOT:
            return f"{names[0]} == 0" if dtype == torch.bool else f"~{names[0]}"
        if op in (Op.MAXIMUM, Op.MINIMUM):
            nans = ", tl.PropagateNan.ALL" if dtype.is_floating_point else ""
            return f"tl.{op}({', '.join(names)}{nans})"
        if dtype == torch.float64 and op in (Op.DIV, Op.SQRT):  # These are exact in float64 anyway.
            return " / ".join(names) if op is Op.DIV else f"tl.sqrt({names[0]})"
        return f"{FORMS[op]}({', '.join(names)})"

    def cast(self, name: str, source: torch.dtype, dtype: torch.dtype) -> str:
        """The source of a cast. Helpers convert the types that a kernel holds only as bytes."""
        if self.target.carrier(source) != source:
            name = f"from_{_BYTE_FLOATS[source]}({name})"
        if self.target.carrier(dtype) != dtype:
            return f"to_{_BYTE_FLOATS[dtype]}({name}.to(tl.float32))"
        return f"{name}.to({type_name(dtype)})"

    def _operands(self, left: Value, right: Value) -> tuple[str, str]:
        """The source of an infix operator's two operands. At most one of them is a literal."""
        right_text = self._operand(right)
        return self.value(left) if isinstance(right, Constant) else self._operand(left), right_text

    def _operand(self, value: Value) -> str:
        """An operand beside a tensor. An ordinary number is written as a literal, which takes that tensor's type."""
        if isinstance(value, Constant) and value.dtype in (torch.float32, torch.int32, torch.int64):
            is_ordinary = 1e-30 < abs(value.number) < 2**31 or value.text in ("0", "0.0")
            if is_ordinary:
                return str(np.float32(value.number)) if value.number % 1 else value.text
        return self.value(value)


def _drops_bits(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast cuts an integer down to 8 or 16 bits."""
    if source.is_floating_point or target.is_floating_point or target == torch.bool:
        return False
    return target.itemsize < min(source.itemsize, 4)


def _constant(value: Constant) -> str:
    number, dtype = value.number, value.dtype
    if not dtype.is_floating_point:
        return f"tl.full((), {number}, {type_name(dtype)})"
    text = repr(number) if dtype == torch.float64 else str(np.float32(number))
    text = text if math.isfinite(number) else f'float("{number}")'
    wide = "tl.float64" if dtype == torch.float64 else "tl.float32"
    # Triton drops the sign of a literal zero.
    made = f"(tl.full((), 0, {wide}) * -1.0)" if text == "-0.0" else f"tl.full((), {text}, {wide})"
    return made if dtype.itemsize >= 4 else f"{made}.to({type_name(dtype)})"
